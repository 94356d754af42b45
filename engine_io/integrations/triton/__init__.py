"""Triton Inference Server's Python backend: its requests and responses as TensorMaps, and model repositories."""

from engine_io.integrations.triton.models import EngineModel, LanguageModel
from engine_io.integrations.triton.repository import write_repository
from engine_io.integrations.triton.requests import from_request, respond, to_response

__all__ = ["EngineModel", "LanguageModel", "from_request", "respond", "to_response", "write_repository"]
