"""Binds a TensorRT plan to pinned and device buffers, and runs it with nothing allocated on the way.

engine-io build model.onnx -o model.plan --max-shapes x:8x3
python samples/run_engine.py model.plan
"""

import sys

import numpy as np

import engine_io as eio


def best_shape(spec: eio.TensorSpec) -> tuple[int, ...]:
    """The shape that the plan's first profile was tuned for."""
    return spec.ranges[0][1]


def main(plan: str) -> None:
    with eio.load_engine(plan) as engine:
        # Inputs in pinned memory, which the host writes and the GPU reads with no copy in between. Outputs on the GPU.
        feed = {
            name: eio.full(best_shape(spec), 0, spec.dtype, location="cpu_pinned")
            for name, spec in engine.inputs.items()
        }
        binding = engine.bind(feed, location="gpu")
        print("inputs: ", binding.inputs)

        for value in range(4):  # from the third run on, a run is one CUDA graph
            for tensor in binding.inputs.values():
                eio.fill(tensor, value % 2)
            outputs = binding.run()  # the same device memory each time: copy what you want to keep

        print("outputs:", outputs)
        for name, tensor in eio.to(outputs, "cpu").items():
            print(f"{name} for inputs of 1:", np.asarray(eio.cast(tensor, "fp32")).ravel()[:8])


if __name__ == "__main__":
    main(sys.argv[1])
