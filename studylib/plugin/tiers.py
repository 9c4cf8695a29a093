"""Whether the gpu tier can run here, and what it means when it cannot."""

import gc
import json
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from fnmatch import fnmatch
from pathlib import Path
from typing import NoReturn

import pytest

TIERS = {
    "cpu": "tiny random and planted models, no network",
    "small": "real models that a laptop runs",
    "gpu": "the papers' own models",
}
CONFIG: ContextVar[pytest.Config] = ContextVar("the pytest run")
UNPINNED = pytest.StashKey[bool]()
GB = 1e9
HEADROOM = 1.2  # device memory for each byte of weights


class Missing(pytest.fail.Exception):  # type: ignore[name-defined]
    """The gpu tier was asked for, and something that it needs is absent."""


def tier_of(item: pytest.Item) -> str:
    return next((tier for tier in reversed(TIERS) if item.get_closest_marker(tier)), "")


def rehearsing() -> bool:
    """Under --rehearsal, a gpu fixture loads tiny stand-ins in place of the real weights."""
    return CONFIG.get().getoption("rehearsal")


def gpu_demanded() -> bool:
    """Whether -m names the gpu tier, other than to leave it out."""
    expression = re.sub(r"\bnot\s*(\([^)]*\)|\w+)", "", CONFIG.get().getoption("markexpr"))
    return "gpu" in re.findall(r"\w+", expression)


def missing(reason: str) -> NoReturn:
    """Fails the test if the gpu tier was asked for, and skips it otherwise."""
    __tracebackhide__ = True
    if gpu_demanded() or rehearsing():
        raise Missing(f"The gpu tier cannot run: {reason}", pytrace=False)
    pytest.skip(f"gpu tier: {reason}")


def require_gpu(
    repos: Iterable[str] | Mapping[str, str] = (), *, memory_gb: float | None = None, cache_gb: float = 0
) -> None:
    """Checks the device, access to `repos`, disk and memory before any download. A rehearsal needs none.

    A repository counts with its top-level safetensors files, or with those that match the pattern it is
    mapped to. Without `memory_gb`, the device must hold the largest repository and a fifth more.
    `cache_gb` is what the study has yet to write to STUDYLIB_CACHE.
    """
    __tracebackhide__ = True
    if rehearsing():
        return
    import torch

    patterns = dict(repos) if isinstance(repos, Mapping) else dict.fromkeys(repos, "*.safetensors")
    if not torch.cuda.is_available():
        also = f" It also needs access to {', '.join(patterns)}." if patterns else ""
        missing(f"there is no CUDA GPU.{also}")
    gc.collect()  # a released model may still be in a reference cycle
    memory = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    if problems := find_shortfalls(patterns, memory, memory_gb, cache_gb):
        missing(" ".join(problems))


def find_shortfalls(
    patterns: Mapping[str, str], memory: float, memory_gb: float | None = None, cache_gb: float = 0
) -> list[str]:
    """One sentence for each unmet requirement, on a device with `memory` free bytes."""
    from huggingface_hub import constants

    from studylib.cache import cache_root

    problems, largest_bytes, download_bytes = [], 0, 0
    for repo, pattern in patterns.items():
        try:
            total_bytes, uncached_bytes = measure_repository(repo, pattern)
        except Exception as error:  # the hub's, the HTTP client's and the system's errors share no base
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            remedy = (
                "" if isinstance(error, FileNotFoundError) else " Accept its licence and run `hf auth login`."
            )
            problems.append(f"No access to {repo} ({cause}).{remedy}")
        else:
            largest_bytes, download_bytes = max(largest_bytes, total_bytes), download_bytes + uncached_bytes
    writes = {
        "HF_HOME": (Path(constants.HF_HUB_CACHE), download_bytes),
        "STUDYLIB_CACHE": (cache_root(), cache_gb * GB),
    }
    problems += find_disk_shortfalls(writes)
    required_bytes = HEADROOM * largest_bytes if memory_gb is None else memory_gb * GB
    if required_bytes > memory:
        problems.append(
            f"The model needs {required_bytes / GB:.1f} GB of GPU memory and {memory / GB:.1f} GB is free."
        )
    return problems


def find_disk_shortfalls(writes: Mapping[str, tuple[Path, float]]) -> Iterator[str]:
    """`writes` maps an environment variable to its directory and bytes. Those on one file system add up."""
    file_systems = defaultdict(list)
    for variable, (directory, size) in writes.items():
        existing = next(filter(Path.exists, (directory, *directory.absolute().parents)))
        if size:
            file_systems[existing.stat().st_dev].append((variable, size, shutil.disk_usage(existing).free))
    for variables, sizes, (free, *_) in (zip(*group, strict=True) for group in file_systems.values()):
        if sum(sizes) > free:
            names = " and ".join(variables)
            yield f"The files in {names} need {sum(sizes) / GB:.1f} GB and {free / GB:.1f} GB is free."


def measure_repository(repo: str, pattern: str) -> tuple[int, int]:
    """The bytes of a repository's or directory's matching files, and those yet to be downloaded."""
    import huggingface_hub as hub
    from huggingface_hub import constants

    if Path(repo).is_dir() or constants.HF_HUB_OFFLINE:
        directory = Path(repo if Path(repo).is_dir() else hub.snapshot_download(repo, allow_patterns=pattern))
        paths = set(directory.glob(pattern))
        for index in directory.glob(f"{pattern}.index.json"):  # stat() raises for a shard that is absent
            paths |= {index.parent / name for name in json.loads(index.read_bytes())["weight_map"].values()}
        sizes, uncached = {str(path): path.stat().st_size for path in paths}, []
    else:
        hub.auth_check(repo)
        sizes = {
            file.rfilename: file.size or 0
            for file in hub.model_info(repo, files_metadata=True).siblings or ()
            if fnmatch(file.rfilename, pattern) and file.rfilename.count("/") == pattern.count("/")
        }
        uncached = [name for name in sizes if not isinstance(hub.try_to_load_from_cache(repo, name), str)]
    if not sizes:
        raise FileNotFoundError(f"no file matches {pattern!r}")
    return sum(sizes.values()), sum(sizes[name] for name in uncached)
