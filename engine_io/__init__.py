"""The tensor layer for running inference engines from Python."""

__version__ = "0.1.0"
