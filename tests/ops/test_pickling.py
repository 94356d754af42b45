import copy
import pickle

import numpy as np
import pytest

import engine_io as eio
from tests.places import assert_same, noise


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_map_is_pickled_by_value(location, protocol):
    arrays = {"view": noise((4, 6)), "empty": noise((0, 2)), "scalar": noise(())}
    tensors = eio.to(arrays | {"laid": eio.full((1, 3, 1, 1), 1, "bf16", layout="CHW4")}, location)
    tensors.update(view=tensors["view"][::-2].transpose(), packed=eio.cast([1, 2, 3], "int4", location))
    for name, again in pickle.loads(pickle.dumps(tensors, protocol)).items():
        tensor = tensors[name]
        assert (again.dtype, again.layout, again.logical_shape) == (tensor.dtype, tensor.layout, tensor.logical_shape)
        assert (again.location.name, again.readonly) == ("GPU" if location == "gpu" else "CPU", False)
        assert eio.format_tensor(eio.to(again, "cpu")) == eio.format_tensor(eio.to(tensor, "cpu"))


def test_protocol_5_passes_contiguous_memory_out_of_band():
    tensor, buffers = eio.as_tensor(noise((1000,))), []
    data = pickle.dumps(tensor, 5, buffer_callback=buffers.append)
    assert len(data) < 200
    assert pickle.loads(data, buffers=buffers).ptr == tensor.ptr
    with pytest.raises(eio.FormatError, match="needs 4000 bytes"):
        pickle.loads(data, buffers=[bytearray(8)])


def test_a_deep_copy_has_memory_of_its_own(location):
    tensor = eio.full((2,), 1, location=location)
    twin = copy.deepcopy(tensor)
    eio.fill(tensor, 2)
    assert_same(twin, np.ones(2, "float32"))
