"""What a served model is called."""

import os
from pathlib import Path


def model_name(path: Path) -> str:
    """A file's stem or a folder's name, as the user sees it: a link is not followed."""
    path = Path(os.path.abspath(path))
    return path.name if path.is_dir() else path.stem
