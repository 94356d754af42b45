"""ONNX Runtime, TensorRT, and the choice between them. Their APIs are called here alone."""
