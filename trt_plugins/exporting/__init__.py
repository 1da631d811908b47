"""The parts of `export` that need PyTorch: running the model, tracing it, and checking the file."""
