"""TensorRT: loading and running plans, and building them. Its Python modules are imported here alone."""
