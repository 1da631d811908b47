"""One recipe per model family: python -m export.NAME model.onnx [--checkpoint FILE]"""
