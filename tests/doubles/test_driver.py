"""The simulated driver bites: each mistake that a real GPU would punish, sooner or later, shows here at once."""

import ctypes
import os
import signal
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver as cu

from tests.doubles import register_kernel
from tests.doubles.cuda import status
from tests.doubles.cuda.memory import host_bytes

THREAD_LOCAL = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL


def ok(result):
    assert result[0] == 0, result[0]
    return int(result[1]) if len(result) > 1 else None


def pinned(nbytes=16):
    address = ok(cu.cuMemHostAlloc(nbytes, 1))
    return address, host_bytes(address, nbytes)


def streams(count, flags=1):
    return [ok(cu.cuStreamCreate(flags)) for _ in range(count)]


def violated(raw, text):
    return any(text in violation for violation in raw.take_violations())


def test_work_happens_only_when_it_is_waited_for(raw):
    (source, sent), (target, received), device = pinned(), pinned(), ok(cu.cuMemAlloc(16))
    stream, idle = streams(2)
    sent[:] = 1
    ok(cu.cuMemcpyHtoDAsync(device, source, 16, stream))
    ok(cu.cuMemcpyDtoHAsync(target, device, 16, stream))
    sent[:] = 2
    ok(cu.cuStreamSynchronize(idle))
    assert np.isnan(received.view(np.float32)).all()
    ok(cu.cuStreamSynchronize(stream))
    assert (received == 2).all()


def test_waiting_for_an_event_does_no_work_queued_after_it(raw):
    device, (stream,), event = ok(cu.cuMemAlloc(1)), streams(1), ok(cu.cuEventCreate(0))
    ok(cu.cuMemsetD8Async(device, 1, 1, stream))
    ok(cu.cuEventRecord(event, stream))
    ok(cu.cuMemsetD8Async(device, 2, 1, stream))
    assert [cu.cuEventQuery(event)[0] for _ in range(3)] == [status.NOT_READY, status.NOT_READY, 0]
    assert raw.peek(device, 1) == [1]


@pytest.mark.parametrize("order", ["none", "event", "host", "legacy"])
def test_streams_race_unless_something_orders_them(raw, order):
    (target, received), device, event = pinned(), ok(cu.cuMemAlloc(16)), ok(cu.cuEventCreate(0))
    writer, reader = (*streams(1, flags=0), 1) if order == "legacy" else streams(2)
    ok(cu.cuMemsetD8Async(device, 7, 16, writer))
    if order == "event":
        ok(cu.cuEventRecord(event, writer))
        ok(cu.cuStreamWaitEvent(reader, event, 0))
    if order == "host":
        ok(cu.cuStreamSynchronize(writer))
    ok(cu.cuMemcpyDtoHAsync(target, device, 16, reader))
    ok(cu.cuStreamSynchronize(reader))
    ok(cu.cuCtxSynchronize())
    assert (received == 7).all() == (order != "none")
    assert violated(raw, "races") == (order == "none")


def test_a_race_is_seen_even_when_the_work_happens_in_the_lucky_order(raw):
    (target, received), device, (writer, reader) = pinned(), ok(cu.cuMemAlloc(16)), streams(2)
    ok(cu.cuMemsetD8Async(device, 7, 16, writer))
    ok(cu.cuMemcpyDtoHAsync(target, device, 16, reader))
    ok(cu.cuStreamSynchronize(writer))
    ok(cu.cuStreamSynchronize(reader))
    assert (received == 7).all()
    assert violated(raw, "races")


@pytest.mark.parametrize("block", [False, True])
def test_pageable_copies_block_or_not(raw, block):
    raw.pageable_copies_block = block
    device, values = ok(cu.cuMemAlloc(4)), np.ones(4, np.uint8)
    ok(cu.cuMemcpyHtoDAsync(device, values.ctypes.data, 4, 1))
    assert (raw.peek(device, 4) == 1).all() == block
    ok(cu.cuCtxSynchronize())


@pytest.mark.parametrize(
    ("mistake", "text"),
    [
        (lambda device, host: cu.cuMemAlloc(0), "0 bytes"),
        (lambda device, host: cu.cuMemFree(device + 8), "not the start"),
        (lambda device, host: cu.cuMemFree(host), "not the start"),
        (lambda device, host: (cu.cuMemFree(device), cu.cuMemFree(device))[1], "not the start"),
        (lambda device, host: cu.cuMemcpyHtoDAsync(device + 8, host, 16, 1), "overrun"),
        (lambda device, host: cu.cuMemcpyHtoDAsync(host, device, 16, 1), "expected GPU 0"),
        (lambda device, host: (cu.cuMemFreeHost(host), cu.cuMemcpyHtoDAsync(device, host, 16, 1))[1], "was freed"),
        (lambda device, host: cu.cuStreamSynchronize(12345), "not a live Stream"),
    ],
)
def test_misuse_fails_the_call_and_the_test(raw, mistake, text):
    assert mistake(ok(cu.cuMemAlloc(16)), pinned()[0])[0] != 0
    assert violated(raw, text)


def test_freeing_what_queued_work_uses_is_a_violation(raw):
    raw.memory.reuse_addresses = True
    device = ok(cu.cuMemAlloc(16))
    ok(cu.cuMemsetD8Async(device, 0, 16, 1))
    ok(cu.cuMemFree(device))
    assert violated(raw, "was freed while a memset was queued")
    assert ok(cu.cuMemAlloc(16)) == device
    assert cu.cuCtxSynchronize()[0] == status.ILLEGAL_ADDRESS
    assert violated(raw, "allocated again")


def test_calls_need_the_right_context_on_their_own_thread(raw):
    device, (stream,) = ok(cu.cuMemAlloc(16)), streams(1)
    with ThreadPoolExecutor() as pool:
        assert pool.submit(cu.cuMemAlloc, 16).result()[0] == status.INVALID_CONTEXT
    ok(cu.cuCtxPushCurrent(ok(cu.cuDevicePrimaryCtxRetain(1))))
    assert cu.cuStreamSynchronize(stream)[0] == status.INVALID_CONTEXT
    assert cu.cuMemsetD8Async(device, 0, 16, 1)[0] != 0
    ok(cu.cuCtxPopCurrent())
    assert len(raw.take_violations()) == 3


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_cannot_use_the_driver(raw):
    child = os.fork()
    if child == 0:
        os._exit(cu.cuMemAlloc(16)[0])
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == status.NOT_INITIALIZED


def test_calls_are_counted_and_fail_on_demand(raw):
    fault = raw.fail("cuMemAlloc", nth=2)
    with raw.counting() as calls:
        assert [cu.cuMemAlloc(8)[0] for _ in range(3)] == [0, status.OUT_OF_MEMORY, 0]
    assert (calls, fault.hit, len(raw.leaks())) == ({"cuMemAlloc": 3}, "cuMemAlloc", 2)
    raw.fail(status=status.ILLEGAL_ADDRESS)
    assert [cu.cuCtxSynchronize()[0], cu.cuMemAlloc(8)[0]] == [status.ILLEGAL_ADDRESS] * 2


def test_pointers_tell_where_they_are(raw):
    kind = cu.CUpointer_attribute
    asked = [kind.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, kind.CU_POINTER_ATTRIBUTE_RANGE_SIZE]
    addresses = (ok(cu.cuMemAlloc(24)) + 8, pinned()[0], np.ones(1).ctypes.data)
    assert [cu.cuPointerGetAttributes(2, asked, address)[1] for address in addresses] == [[2, 24], [1, 16], [0, 0]]


def test_a_graph_runs_nothing_until_launched_and_goes_stale_with_its_memory(raw):
    device, (stream,) = ok(cu.cuMemAlloc(4)), streams(1)
    ok(cu.cuStreamBeginCapture(stream, THREAD_LOCAL))
    ok(cu.cuMemsetD8Async(device, 3, 4, stream))
    graph = ok(cu.cuGraphInstantiate(ok(cu.cuStreamEndCapture(stream)), 0))
    ok(cu.cuStreamSynchronize(stream))
    assert (raw.peek(device, 4) != 3).all()
    ok(cu.cuGraphLaunch(graph, stream))
    ok(cu.cuStreamSynchronize(stream))
    assert (raw.peek(device, 4) == 3).all()
    ok(cu.cuMemFree(device))
    assert cu.cuGraphLaunch(graph, stream)[0] != 0
    assert violated(raw, "has been freed")


@pytest.mark.parametrize(
    "forbidden",
    [
        lambda device, stream: cu.cuMemAlloc(8),
        lambda device, stream: cu.cuMemFree(device),
        lambda device, stream: cu.cuStreamSynchronize(stream),
        lambda device, stream: cu.cuCtxSynchronize(),
        lambda device, stream: cu.cuMemcpyHtoDAsync(device, np.ones(4, np.uint8), 4, stream),
    ],
)
def test_a_forbidden_call_spoils_a_capture(raw, forbidden):
    device, (stream,) = ok(cu.cuMemAlloc(4)), streams(1)
    ok(cu.cuStreamBeginCapture(stream, THREAD_LOCAL))
    assert forbidden(device, stream)[0] == status.CAPTURE_UNSUPPORTED
    assert cu.cuStreamEndCapture(stream)[0] == status.CAPTURE_INVALIDATED


def test_a_kernel_gets_its_parameters_as_they_were_at_launch_and_checked_memory(raw):
    def count_threads(launch):
        (address,) = struct.unpack("Q", launch.params[0])
        launch.write(address, launch.block[0])[:] = np.arange(launch.block[0])

    register_kernel("count_threads", [8], count_threads)
    module = ok(cu.cuModuleLoadData(b".visible .entry count_threads() {}\0"))
    function, device = ok(cu.cuModuleGetFunction(module, b"count_threads")), ok(cu.cuMemAlloc(4))
    for threads in (4, 5):
        ok(cu.cuLaunchKernel(function, 1, 1, 1, threads, 1, 1, 0, 1, ((device,), (ctypes.c_void_p,)), 0))
    assert cu.cuCtxSynchronize()[0] == status.ILLEGAL_ADDRESS
    assert list(raw.peek(device, 4)) == [0, 1, 2, 3]
    assert violated(raw, "overrun")


START = "from cuda.bindings import driver as cu; cu.cuInit(0); cu.cuCtxPushCurrent(cu.cuDevicePrimaryCtxRetain(0)[1]);"


@pytest.mark.parametrize(
    ("args", "exit_status"),
    [
        (["-c", START + "import ctypes; ctypes.string_at(int(cu.cuMemAlloc(8)[1]), 8)"], -signal.SIGSEGV),
        (["-c", START + "cu.cuMemAlloc(0)"], 70),
        (["--no-device", "-c", "from cuda.bindings import driver as cu; exit(int(cu.cuInit(0)[0]))"], status.NO_DEVICE),
    ],
    ids=["reading device memory crashes", "a violation fails it", "no device"],
)
def test_another_process_over_the_doubles(args, exit_status, pytestconfig):
    command = [sys.executable, "-m", "tests.doubles", "--tensorrt", "none", *args]
    assert subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True).returncode == exit_status
