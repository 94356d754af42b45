import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # tests import the bare runtime too
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

pytest_plugins = ["tests.doubles.plugin"]
