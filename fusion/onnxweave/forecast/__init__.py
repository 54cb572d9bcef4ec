"""What ONNX Runtime will launch for a model, and how long that takes."""
