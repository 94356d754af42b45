"""A simulated CUDA driver, loaded beneath the real `cuda.bindings.driver`."""
