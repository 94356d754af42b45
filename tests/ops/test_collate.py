import numpy as np
import pytest
import torch

import engine_io as eio
from tests.places import assert_same, noise


def test_split_undoes_collate(location):
    requests = [{"x": noise((rows, 3), seed=rows), "n": np.full(rows, rows)} for rows in (1, 0, 3)]
    batch = eio.collate(eio.to(request, location) for request in requests)
    assert_same(batch["x"], np.concatenate([request["x"] for request in requests]))
    parts = eio.split(batch, eio.to([1, 0, 3], location))
    for part, request in zip(parts, requests, strict=True):
        assert part["x"].owner is batch["x"].owner
        for name in request:
            assert_same(part[name], request[name])


def test_ragged_axes_are_padded_on_request(location):
    rows = [torch.arange(1, n + 1) for n in (2, 5, 0)]
    maps = [eio.to({"ids": row[None], "mask": torch.ones(1, len(row), n + 1)}, location) for n, row in enumerate(rows)]
    batch = eio.collate(maps, pad={"ids": -1, "mask": 0})
    assert_same(batch["ids"], torch.nn.utils.rnn.pad_sequence(rows, True, -1))
    mask = np.zeros((3, 5, 3), "float32")
    mask[0, :2, :1] = mask[1, :, :2] = 1
    assert_same(batch["mask"], mask)
    assert_same(eio.collate(maps, pad=0)["mask"], mask)
    with pytest.raises(eio.ShapeError, match=r'"ids": map 1 has shape \(1, 5\).*pad='):
        eio.collate(maps)


def test_names_are_matched_and_absent_tensors_skipped():
    batch = eio.collate([{"a": [1], "b": [2], "c": None}, eio.TensorMap({"b": np.array([4]), "a": torch.tensor([3])})])
    assert {name: array.tolist() for name, array in batch.numpy().items()} == {"a": [1, 3], "b": [2, 4]}


def test_one_map_is_copied_too():
    source = np.ones((1, 2))
    assert not np.shares_memory(eio.collate([{"x": source}])["x"].numpy(), source)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: eio.collate([]), "no maps"),
        (lambda: eio.collate({"x": [1]}), "item 0 is str"),
        (lambda: eio.collate([{"x": [1]}, {"x": [1], "y": [1]}]), 'map 1 has the names "x", "y"'),
        (lambda: eio.collate([{"x": np.ones(1)}, {"x": np.ones(1, "int8")}]), '"x": map 1 is INT8'),
        (lambda: eio.collate([{"x": 1.0}]), '"x".*no axis 0'),
        (lambda: eio.collate([{"x": [[1]]}, {"x": [1]}], pad=0), '"x": map 1 has shape'),
        (lambda: eio.collate([{"x": [[1]]}, {"x": [[1, 2]]}], pad=0.5), '"x".*cannot hold'),
        (lambda: eio.collate([{"x": [1]}], pad={"y": 0}), 'no tensor named "y"'),
        (lambda: eio.split({"x": np.ones(3)}, [1, 1]), '"x".*add up to 2'),
        (lambda: eio.split({"x": np.ones(3)}, [4, -1]), "negative"),
        (lambda: eio.split({"x": np.ones(())}, [1]), r'"x" has shape \(\)'),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(eio.EngineIOError, match=message):
        call()


def test_padded_images_with_no_batch_axis_are_refused():
    with pytest.raises(eio.ShapeError, match="no batch axis"):
        eio.collate([{"image": eio.empty((3, 2, 2), layout="CHW4")}] * 2)
