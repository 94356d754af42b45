"""The uses of DLPack that crash a deleter written in Python, each in a process of its own."""

import subprocess
import sys
from pathlib import Path

import pytest

CONSUMER = """
#include <pthread.h>
#include <stdlib.h>
static void (*deleter)(void*);
static void* managed;
static void release(void) { deleter(managed); }
static void* run(void* unused) { release(); return 0; }
void take(void (*d)(void*), void* m) { deleter = d; managed = m; }
void on_a_thread(void) { pthread_t t; pthread_create(&t, 0, run, 0); pthread_join(t, 0); }
void at_exit(void) { atexit(release); }
"""
START = """
import ctypes, sys, threading, numpy as np, engine_io as eio
from engine_io.tensor.capsule import HAS_VERSIONED
from tests.tensor.dlpack_structs import rename, struct_of
class Owner:
    array = np.ones(3)
    def __del__(self, write=sys.stdout.write): write("freed ")
def export(**options):
    return eio.Tensor("cpu", "fp64", (3,), Owner.array.ctypes.data, owner=Owner()).__dlpack__(**options)
def take(capsule, name):
    struct = struct_of(capsule)
    rename(capsule, name)
    c.take(struct.deleter, ctypes.byref(struct))
def fail(*held): raise KeyError("mine")
def while_raising(make):
    try: [make(), fail()]
    except KeyError as error: assert error.args == ("mine",)
c, V1 = ctypes.CDLL(sys.argv[1]), {"max_version": (1, 0)}
USED = b"used_dltensor_versioned" if HAS_VERSIONED else b"used_dltensor"
"""
CASES = {
    "dropped during an exception": ("while_raising(lambda: export(**V1)); while_raising(export)", 2),
    "consumer dropped during an exception": ("while_raising(lambda: eio.from_dlpack(export(**V1)))", 1),
    "renamed as Triton does": (
        "box = [export()]; take(box[0], b'used_dlpack'); c.on_a_thread(); while_raising(box.pop); export()",
        2,
    ),
    "freed on a native thread": ("take(export(**V1), USED); c.on_a_thread()", 1),
    "freed on a Python thread": ("threading.Thread(target=[eio.from_dlpack(export())].clear).start()", 1),
    "freed after the interpreter has gone": ("take(export(**V1), USED); c.at_exit()", None),
    "alive at exit": ("kept = export(), export(**V1), eio.from_dlpack(export()), eio.from_dlpack(export(**V1))", None),
}


@pytest.fixture(scope="module")
def consumer(tmp_path_factory):
    path = tmp_path_factory.mktemp("consumer") / "consumer.so"
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-pthread", "-o", path, "-xc", "-"], input=CONSUMER, text=True, check=True
    )
    return path


@pytest.mark.parametrize("case", CASES)
def test_the_process_ends_quietly_and_each_owner_is_freed_once(consumer, case):
    code, freed = CASES[case]
    command = [sys.executable, "-X", "dev", "-c", START + code, consumer]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert freed is None or done.stdout.count("freed") == freed
