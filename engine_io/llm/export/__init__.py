"""From a Hugging Face checkpoint to a folder that `load_llm` serves, without torch."""

from engine_io.llm.export.checkpoint import export_llm

__all__ = ["export_llm"]
