"""A stand-in for TensorRT's Python modules, whose engines compute an ONNX graph on the addresses they were given."""
