"""Plans that were built for `load_engine`, kept on disk under a digest of all that went into them."""

from __future__ import annotations

import hashlib
import inspect
import os
import platform
from pathlib import Path
from typing import Any

from filelock import FileLock

import engine_io
from engine_io.backends.source import ModelLike, Source
from engine_io.backends.tensorrt.build import Recipe
from engine_io.backends.tensorrt.progress import Progress
from engine_io.errors import FileError, LoadError, TensorNameError
from engine_io.ops.files.atomic import atomic_file


def cache_folder() -> Path:
    """`$ENGINE_IO_CACHE/plans`, by default under `$XDG_CACHE_HOME/engine-io` or `~/.cache/engine-io`."""
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("ENGINE_IO_CACHE") or f"{caches}/engine-io", "plans").expanduser()


def cached_plan(model: ModelLike, progress: Progress | None = None, **options: Any) -> bytes:
    """`build_engine(model, **options)`, unless it has been built before. Of processes that ask at once, one builds."""
    known = list(inspect.signature(Recipe.of).parameters)[1:]
    for name in options.keys() - known:
        raise TensorNameError.unknown("build option", name, known)
    recipe = Recipe.of(model, **options)
    folder, key = cache_folder(), _key(recipe)
    try:
        if plan := _find(folder, key):
            return plan
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(folder / f"{key}.lock"):
            return _find(folder, key) or _build(recipe, progress, folder, key)
    except OSError as error:
        problem = error if isinstance(error, FileError) else FileError.of(error, "use the plan cache", folder)
        raise FileError(f"{problem}; set ENGINE_IO_CACHE to a folder that can be written") from None


def _find(folder: Path, key: str) -> bytes | None:
    """A plan's file is named for its contents too, so one that was damaged is passed over."""
    for path in folder.glob(f"{key}-*.plan"):
        plan = path.read_bytes()
        if path.name == _file_name(key, plan):
            return plan
    return None


def _build(recipe: Recipe, progress: Progress | None, folder: Path, key: str) -> bytes:
    plan = recipe.build(progress)
    if _key(recipe) != key:
        raise LoadError(f"{recipe.source.label} or its weights changed during the build; load it again")
    with atomic_file(folder / _file_name(key, plan)) as file:
        file.write(plan)
    return plan


def _file_name(key: str, plan: bytes) -> str:
    return f"{key}-{_digest(plan)}.plan"


def _key(recipe: Recipe) -> str:
    files = recipe.files()[recipe.source.path is not None :]
    gpu = recipe.gpu and (recipe.gpu.name, recipe.gpu.capability)
    ingredients = (
        [_digest(source.data) for source in (recipe.source, *map(Source.of, files))],
        [[sorted(shapes.items()) for shapes in request] for request in recipe.requests],
        (recipe.workspace, recipe.fp16, os.environ.get("NVIDIA_TF32_OVERRIDE")),
        (recipe.library.label, gpu, platform.system(), platform.machine(), engine_io.__version__),
    )
    return _digest(repr(ingredients).encode())


def _digest(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
