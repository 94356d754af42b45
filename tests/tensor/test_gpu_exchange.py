"""DLPack and the CUDA array interface on pinned and GPU memory, where streams have to be ordered."""

from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import engine_io as eio
from engine_io.memory.driver import api
from tests.places import assert_same
from tests.tensor.dlpack_structs import Producer, struct_of

SEVENS = np.full(8, 0x07070707, "int32")


def being_filled():
    """A GPU tensor whose values are still queued on a stream."""
    tensor = eio.empty((8,), "int32", "gpu")
    eio.fill(tensor, 0x07070707, stream=eio.Stream())
    return tensor


def read_on(stream, ptr):
    """What a library sees that knows only its stream and an address."""
    landing = eio.empty((8,), "int32", "cpu_pinned")
    stream.download(landing.ptr, ptr, landing.nbytes)
    stream.synchronize()
    return landing.numpy().copy()


@pytest.mark.parametrize("own_stream", [False, True])
def test_an_export_is_ready_on_the_consumers_stream(gpu, own_stream):
    tensor, consumer = being_filled(), eio.Stream() if own_stream else eio.Stream.of(None, 0)
    struct = struct_of(tensor.__dlpack__(stream=consumer.handle if own_stream else None, max_version=(1, 0)))
    assert tensor.__dlpack_device__() == (struct.tensor.device_type, struct.tensor.device_id) == (2, 0)
    assert_same(read_on(consumer, struct.tensor.data), SEVENS)


def test_a_consumer_can_ask_for_no_ordering_and_never_for_stream_zero(sim):
    tensor = being_filled()
    with sim.counting() as calls:
        tensor.__dlpack__(stream=-1, max_version=(1, 0))
    assert not calls
    with pytest.raises(eio.ArgumentError, match="stream must be"):
        tensor.__dlpack__(stream=0)


def test_dl_device_copies_across_the_bus(gpu):
    on_host = eio.from_dlpack(being_filled().__dlpack__(dl_device=(1, 0), max_version=(1, 0)))
    assert_same(on_host.numpy(), SEVENS)
    assert eio.from_dlpack(on_host.__dlpack__(dl_device=(2, 0), max_version=(1, 0))).location is eio.Location.GPU
    with pytest.raises(BufferError, match="without a copy"):
        on_host.__dlpack__(dl_device=(2, 0), copy=False)


def test_pinned_memory_is_cpu_memory_unless_asked_for_as_cuda_host(gpu):
    pinned = eio.to(SEVENS, "cpu_pinned")
    assert torch.from_dlpack(pinned).data_ptr() == pinned.ptr
    again = eio.from_dlpack(pinned.__dlpack__(dl_device=(3, 0), max_version=(1, 0)))
    assert (again.location, again.ptr) == (eio.Location.CPU_PINNED, pinned.ptr)


def test_an_import_asks_for_the_legacy_stream_and_waits_for_it(gpu):
    memory = eio.empty((8,), "int32", "gpu")
    eio.Stream.of(None, 0).memset(memory.ptr, 7, memory.nbytes)
    producer = Producer((8,), device_type=2, data=memory.ptr)
    assert_same(eio.as_tensor(producer), SEVENS)
    assert producer.asked[0]["stream"] == 1


def test_a_second_gpu_keeps_its_index(sim):
    tensor = eio.to(SEVENS, "gpu", device=1)
    described = SimpleNamespace(__cuda_array_interface__=tensor.__cuda_array_interface__)
    for again in (eio.from_dlpack(tensor), eio.as_tensor(described)):
        assert (again.device, again.ptr) == (1, tensor.ptr)
        assert_same(again, SEVENS)


@pytest.mark.parametrize("protocol", ["dlpack", "cuda array"])
def test_exported_memory_is_not_reused_under_the_consumers_work(gpu, protocol):
    tensor, consumer, landing = eio.to(SEVENS, "gpu"), eio.Stream(), eio.empty((8,), "int32", "cpu_pinned")
    if protocol == "dlpack":
        tensor.__dlpack__(stream=consumer.handle, max_version=(1, 0))
    else:
        assert tensor.__cuda_array_interface__
    consumer.download(landing.ptr, tensor.ptr, tensor.nbytes)
    del tensor
    eio.full((8,), 0, "int32", "gpu")
    consumer.synchronize()
    assert_same(landing.numpy(), SEVENS)


def test_the_cuda_array_interface_describes_a_view_and_its_stream(gpu):
    tensor = being_filled()
    interface = tensor.reshape(2, 4)[:, ::2].__cuda_array_interface__
    assert_same(read_on(eio.Stream.of(interface.pop("stream"), 0), tensor.ptr), SEVENS)
    assert interface == {
        "version": 3,
        "shape": (2, 2),
        "typestr": "<i4",
        "data": (tensor.ptr, False),
        "strides": (16, 8),
    }
    assert tensor[:0].__cuda_array_interface__["data"][0] == 0
    assert not hasattr(tensor.view("bf16"), "__cuda_array_interface__")
    assert not hasattr(eio.empty((1,)), "__cuda_array_interface__")


def test_a_cuda_array_is_read_after_its_stream(gpu):
    memory, producer = eio.empty((8,), "int32", "gpu"), eio.Stream()
    producer.memset(memory.ptr, 7, memory.nbytes)
    interface = {"version": 3, "shape": (4,), "typestr": "<i4", "data": (memory.ptr, True), "strides": (8,)}
    tensor = eio.as_tensor(SimpleNamespace(__cuda_array_interface__=interface | {"stream": producer.handle}))
    assert (tensor.readonly, tensor.strides) == (True, (2,))
    assert_same(tensor, SEVENS[:4])
    for change in [{"stream": 0}, {"mask": object()}, {"typestr": ">i4"}, {"strides": (6,)}]:
        with pytest.raises(eio.EngineIOError):
            eio.as_tensor(SimpleNamespace(__cuda_array_interface__=interface | change))


def test_torch_is_asked_within_its_own_choice_of_gpu(sim, monkeypatch):
    class LikeTorch(Producer):
        is_neg, requires_grad = bool, False

    memory, chosen = eio.to(SEVENS, "gpu", device=1), []
    producer = LikeTorch((8,), device_type=2, device_id=1, data=memory.ptr)

    @contextmanager
    def device(index):
        yield
        chosen.append((index, len(producer.asked)))

    monkeypatch.setattr(torch.cuda, "device", device)
    assert_same(eio.as_tensor(producer), SEVENS)
    assert chosen == [(1, 1)]


def test_any_other_producer_is_asked_with_its_gpu_current(sim):
    class Particular(Producer):
        def __dlpack__(self, **options):
            status, device = api().cuCtxGetDevice()
            if status or int(device) != 1:
                raise BufferError("that tensor is not on the current device")
            return super().__dlpack__(**options)

    memory = eio.to(SEVENS, "gpu", device=1)
    producer = Particular((8,), device_type=2, device_id=1, data=memory.ptr)
    assert_same(eio.as_tensor(producer), SEVENS)


def test_a_numpy_view_of_pinned_memory_waits_for_a_queued_upload(gpu):
    pinned, stream = eio.to(SEVENS, "cpu_pinned"), eio.Stream()
    for _ in range(2):
        pinned.numpy()[:] = SEVENS
        uploaded = eio.to(pinned, "gpu", stream=stream)
        pinned.numpy()[:] = 0
        assert_same(uploaded, SEVENS)
