"""Runs a program over the doubles.

    python -m tests.doubles [--no-device] [--tensorrt FLAVOUR,...|none] (-m MODULE | -c CODE | SCRIPT) [ARG]...

A violation, up to and including the program's exit, is printed and makes the status 70.
"""

import atexit
import os
import runpy
import sys

from tests.doubles import install


def report(sim):
    if sim.violations:
        print("violations:", *sim.violations, sep="\n  ", file=sys.stderr, flush=True)
        os._exit(70)


def main(args):
    options = {}
    while args[0] in ("--no-device", "--tensorrt"):
        if args.pop(0) == "--no-device":
            options["no_device"] = True
        else:
            options["tensorrt"] = args.pop(0).replace("none", "")
    atexit.register(report, install(**options))
    sys.argv = args[1:] if args[0] in ("-m", "-c") else args
    if args[0] == "-m":
        runpy.run_module(args[1], run_name="__main__", alter_sys=True)
    elif args[0] == "-c":
        exec(args[1], {"__name__": "__main__"})
    else:
        runpy.run_path(args[0], run_name="__main__")


main(sys.argv[1:])
