"""The ONNX graph inside a stand-in plan: what it declares, and how it is computed on raw bytes."""

import ctypes
import functools
import os
from typing import NamedTuple

import numpy as np
import onnx
import onnx.parser

from tests.doubles.tensorrt.values import DATA_TYPES

_TYPE_NAMES = {onnx_type: name for name, (_, _, onnx_type, _) in DATA_TYPES.items()}
_DATA_DEPENDENT_OPERATORS = {"NonZero", "NonMaxSuppression", "Unique", "Compress"}


class Declared(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    """-1 on a dynamic axis."""
    dimension_names: tuple[str, ...]

    @property
    def bits(self):
        return DATA_TYPES[self.dtype][1]

    @property
    def onnx_type(self):
        return DATA_TYPES[self.dtype][2]


def as_model(model):
    """A ModelProto from one, its bytes, its path, or a graph in ONNX's text syntax."""
    if isinstance(model, onnx.ModelProto):
        return model
    if isinstance(model, bytes):
        return onnx.load_from_string(model)
    if isinstance(model, str) and "=>" in model:
        header = "" if model.lstrip().startswith("<") else '<ir_version: 11, opset_import: ["": 23]>'
        return onnx.parser.parse_model(header + model)
    return onnx.load(model)


def _declared(value):
    tensor = value.type.tensor_type
    if tensor.elem_type not in _TYPE_NAMES or not tensor.HasField("shape"):
        raise ValueError(f"TensorRT does not take {value.name}: {onnx.helper.printable_type(value.type)}")
    shape = tuple(dim.dim_value if dim.HasField("dim_value") else -1 for dim in tensor.shape.dim)
    return Declared(_TYPE_NAMES[tensor.elem_type], shape, tuple(dim.dim_param for dim in tensor.shape.dim))


class Graph:
    def __init__(self, model):
        self.model = model
        weights = {initializer.name for initializer in model.graph.initializer}
        self.inputs = {value.name: _declared(value) for value in model.graph.input if value.name not in weights}
        self.outputs = {value.name: _declared(value) for value in model.graph.output}

    def data_dependent_outputs(self):
        """The outputs with a dynamic axis that come from an operator whose result's shape depends on values."""
        tainted = set()
        for node in self.model.graph.node:
            if node.op_type in _DATA_DEPENDENT_OPERATORS or tainted.intersection(node.input):
                tainted.update(node.output)
        return [name for name, output in self.outputs.items() if name in tainted and -1 in output.shape]

    def compute(self, feed):
        """Both `feed` and the result map a name to (shape, packed bytes as a uint8 array)."""
        return self._compute_by_runtime(feed) if self._session else self._compute_by_reference(feed)

    @functools.cached_property
    def _session(self):
        """None where ONNX Runtime has no kernel for one of the types."""
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        try:
            return onnxruntime.InferenceSession(self.model.SerializeToString(), options, ["CPUExecutionProvider"])
        except Exception:
            return None

    def _compute_by_runtime(self, feed):
        from onnxruntime import OrtValue

        values = {}
        for name, (shape, data) in feed.items():
            values[name] = OrtValue.ortvalue_from_shape_and_type(list(shape), self.inputs[name].onnx_type)
            if data.size:
                ctypes.memmove(values[name].data_ptr(), data.ctypes.data, data.size)
        results = {}
        for name, value in zip(self.outputs, self._session.run_with_ort_values(None, values), strict=True):
            data = np.empty(value.tensor_size_in_bytes(), np.uint8)
            if data.size:
                ctypes.memmove(data.ctypes.data, value.data_ptr(), data.size)
            results[name] = (tuple(value.shape()), data)
        return results

    def _compute_by_reference(self, feed):
        from onnx.reference import ReferenceEvaluator

        arrays = {
            name: onnx.numpy_helper.to_array(
                onnx.TensorProto(data_type=self.inputs[name].onnx_type, dims=shape, raw_data=data.tobytes())
            )
            for name, (shape, data) in feed.items()
        }
        results = ReferenceEvaluator(self.model).run(None, arrays)
        return {
            name: (array.shape, np.frombuffer(onnx.numpy_helper.from_array(array).raw_data, np.uint8))
            for name, array in zip(self.outputs, map(np.asarray, results), strict=True)
        }
