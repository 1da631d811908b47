"""Sessions, engines and checks of ONNX files. Nothing here imports PyTorch."""
