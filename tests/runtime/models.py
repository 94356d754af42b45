"""Small ONNX models, written as text."""

import onnx.parser

INCREMENT = "g (float[batch,3] x) => (float[batch,3] y) { one = Constant<value_float=1.0>()  y = Add(x, one) }"
SUBTRACT = "g (float[N,3] a, float[N,3] b) => (float[N,3] y) { y = Sub(a, b) }"
TWO_OUTPUTS = "g (float[n] x) => (float[n] twice, float[n] minus) { twice = Add(x, x)  minus = Neg(x) }"
NONZERO = "g (float[n] x) => (int64[1,k] y) { y = NonZero(x) }"
SCATTER = """g (float[4] past, int64[1,1] at, float[1] value) => (float[4] present, float total) {
    present = ScatterND<reduction="add">(past, at, value)  total = ReduceSum<keepdims=0>(present) }"""


def model(text, opset=21):
    return onnx.parser.parse_model(f'<ir_version: 11, opset_import: ["": {opset}]> {text}')


def identity(onnx_type="float", shape="[n]"):
    return f"g ({onnx_type}{shape} x) => ({onnx_type}{shape} y) {{ y = Identity(x) }}"
