"""Writing ONNX files. Only `export` imports PyTorch."""
