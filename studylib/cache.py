"""Directories that are expensive to build, such as trained weights, kept under a key of their settings."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock


def cache_root() -> Path:
    return Path(os.environ.get("STUDYLIB_CACHE") or Path.home() / ".cache" / "studylib")


def get_cache_path(name: str, settings: object) -> Path:
    """The directory that `cached` returns for `settings`. It exists only once it is complete."""
    key = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]
    return cache_root() / f"{name}-{key}"


def cached(name: str, settings: object, build: Callable[[Path], object]) -> Path:
    """The directory that `build` fills, built at most once for each JSON-serialisable `settings`.

    Other processes wait for the one that builds. An interrupted build is never returned.
    """
    directory = get_cache_path(name, settings)
    directory.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{directory}.lock"):
        if not directory.exists():
            partial = Path(f"{directory}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            build(partial)
            partial.rename(directory)
    return directory
