"""Whole detectors: adapters for PyTorch models, and what runs their files on photos without it."""
