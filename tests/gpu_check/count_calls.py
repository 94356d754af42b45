"""Prints, as JSON, the TensorRT and CUDA calls that one run makes, as the doubles count them."""

import json

import engine_io as eio
from tests.doubles import install
from tests.doubles.tensorrt.plan import make_plan
from tests.gpu_check.workload import feed_for, sums


def calls_in_a_run(sim, engine, feed):
    """The calls of one run, by name, once the engine has settled on these shapes."""
    for _ in range(20):
        engine.run(feed)
    with sim.counting() as calls:
        engine.run(feed)
    return calls


def main():
    sim, counts = install(), {}
    for key, capturable in (("calls_per_run", False), ("calls_per_graph_run", True)):
        with eio.load_engine(make_plan(sums(3, 2), capturable=capturable)) as engine:
            counts[key] = calls_in_a_run(sim, engine, feed_for(3)).total()
    print(json.dumps(counts))


if __name__ == "__main__":
    main()
