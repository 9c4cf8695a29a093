"""Finished batches on disk, so that an interrupted run resumes where it stopped."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from studylib.evidence import store


@dataclass
class Journal:
    """Per-prompt results by key. `reused` counts those that were read, and `used` holds the requested keys.

    A run never reads the batches that it wrote itself.
    """

    directory: Path
    run: str = field(default_factory=lambda: uuid.uuid4().hex)
    reused: int = 0
    used: set[str] = field(default_factory=set)
    _last_read_counts: dict[str, int] = field(default_factory=dict, repr=False)

    def read(self, key: str) -> dict[int, Any]:
        """Return results by prompt index. A damaged batch counts as unfinished."""
        results: dict[int, Any] = {}
        for path in sorted((self.directory / key).glob("*.json")):
            if not path.name.startswith(self.run):
                with suppress(store.UnreadableResult, FileNotFoundError):
                    results |= store.load(path)
        self.used.add(key)
        self._last_read_counts[key] = len(results)
        self.reused += len(results)
        return results

    def write(self, key: str, results: dict[int, Any]) -> None:
        store.save(results, self.directory / key / f"{self.run}-{min(results)}.json")

    def discard(self, key: str) -> None:
        """Delete the batches of `key`, and subtract its last `read` from `reused`."""
        self.reused -= self._last_read_counts.pop(key, 0)
        discarded = self.directory / f".discarded-{uuid.uuid4().hex}"
        with suppress(FileNotFoundError):
            (self.directory / key).rename(discarded)  # atomic: a kill leaves no stale batch under `key`
            shutil.rmtree(discarded)

    @contextmanager
    def activate(self) -> Iterator["Journal"]:
        token = ACTIVE.set(self)
        try:
            yield self
        finally:
            ACTIVE.reset(token)


ACTIVE: ContextVar[Journal | None] = ContextVar("active journal", default=None)


@contextmanager
def resumable(folder: str | Path) -> Iterator[Journal]:
    """Store each finished batch in the directory `folder`, and reuse an earlier run's if the inputs are equal."""
    with Journal(Path(folder)).activate() as journal:
        yield journal
