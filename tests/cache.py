"""The folder where tests and benchmarks keep models and tools between runs."""

import os
from pathlib import Path

CACHE = Path(os.environ.get("ENGINE_IO_TEST_CACHE") or Path.home() / ".cache" / "engine-io-tests")
