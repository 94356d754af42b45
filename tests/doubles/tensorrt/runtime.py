"""`Runtime` and the plugin registry."""

import os
from pathlib import Path

from tests.doubles.cuda.status import Misuse
from tests.doubles.tensorrt.calls import Rejection, api
from tests.doubles.tensorrt.plan import read_plan


class IPluginRegistry:
    @api(failure=None)
    def load_library(self, plugin_path):
        if not isinstance(plugin_path, str):
            raise TypeError("load_library(): incompatible function arguments")
        if not os.path.isfile(plugin_path):
            raise Rejection(f"Unable to open library: {plugin_path}")
        name = Path(plugin_path).name
        if name in self._trt.plugins:
            raise Rejection(f"Cannot register the library as its plugin creators exist already: {plugin_path}")
        self._trt.plugins.add(name)
        return object()


class Runtime:
    def __init__(self, logger):
        self._trt.register(logger)
        self.logger = logger
        self.engine_host_code_allowed = False
        if not self._trt.gpu.present and self._trt.flavour != "rtx":
            self._trt.gpu.violate("a Runtime was made with no GPU, which can crash the process")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        """Frees nothing, as in the real bindings."""

    @api()
    def get_plugin_registry(self):
        return self._trt.module.IPluginRegistry()

    @api(failure=None)
    def deserialize_cuda_engine(self, serialized_engine):
        try:
            graph, decisions = read_plan(memoryview(serialized_engine), self._trt.flavour)
        except ValueError as error:
            raise Rejection(error) from None
        if decisions["host_code"] and not self.engine_host_code_allowed:
            raise Rejection("Cannot deserialize engine with lean runtime since getEngineHostCodeAllowed() is false")
        for plugin in set(decisions["plugins"]) - self._trt.plugins:
            raise Rejection(f"Cannot find plugin: {Path(plugin).stem}, version: 1, namespace:.")
        if self._trt.gpu.current_device() is None:
            raise Misuse("no context is current on this thread")
        return self._trt.module.ICudaEngine(self, graph, decisions)
