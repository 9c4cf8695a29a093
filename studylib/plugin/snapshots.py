"""The `pinned` fixture: a syrupy extension for the snapshots of `snapshot_format`."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from syrupy.assertion import SnapshotAssertion
from syrupy.data import SnapshotCollection, SnapshotCollections
from syrupy.extensions.base import AbstractSyrupyExtension
from syrupy.extensions.single_file import SingleFileSnapshotExtension, WriteMode
from syrupy.location import PyTestLocation

from studylib.evidence import store
from studylib.plugin import snapshot_format
from studylib.plugin.claims import SNAPSHOT_MISMATCH
from studylib.plugin.snapshot_format import format_rows, has_header, label_rows, parse_rows
from studylib.plugin.tiers import UNPINNED, rehearsing, tier_of

MAX_DIFF_LINES = 20


class RecordLines(SingleFileSnapshotExtension):
    file_extension = "jsonl"
    _write_mode = WriteMode.TEXT
    tolerance = 1e-3
    is_updating = False
    format_1_rows: list[Any] | None = None  # of the current assertion's file, if it has no header

    @classmethod
    def dirname(cls, *, test_location: PyTestLocation) -> str:
        """Not __snapshots__, from which syrupy's other extensions delete unknown files."""
        return str(Path(test_location.filepath).parent / "__pinned__" / test_location.basename)

    @classmethod
    def get_snapshot_name(cls, *, test_location: PyTestLocation, index: Any = 0) -> str:
        """Where syrupy drops characters from a test's name, append a hash of the full name."""
        full_name = AbstractSyrupyExtension.get_snapshot_name(test_location=test_location, index=index)
        name = super().get_snapshot_name(test_location=test_location, index=index)
        if name == full_name:
            return name
        unique_name = f"{name[:100]}.{store.digest(full_name)[:8]}"
        directory = Path(cls.dirname(test_location=test_location))
        if cls.is_updating or (directory / f"{unique_name}.jsonl").exists():
            return unique_name
        rows = read_rows(directory / f"{name}.jsonl")  # format 1 used the ambiguous name
        return name if rows and not has_header(rows) else unique_name

    @classmethod
    def matches_test_location(cls, **_: Any) -> bool:
        return True  # syrupy does not recognise a name with a hash

    def discover_snapshots(self, **_: Any) -> SnapshotCollections:
        """Report none as unused: a test that did not run here may belong to another tier."""
        return SnapshotCollections()

    def serialize(self, data: Any, **_: Any) -> str:
        if self.format_1_rows:
            return format_rows(snapshot_format.build_format_1_rows(data, self.format_1_rows), self.tolerance)
        return format_rows(snapshot_format.build_rows(data), self.tolerance)

    @classmethod
    def describe_change(cls, new: Any, old: Any) -> str:
        """Return an empty string if the two rows match."""
        if isinstance(new, dict) and isinstance(old, dict):
            keys = snapshot_format.find_changed_keys(new, old, cls.tolerance)
            return "; ".join(f"{key} {old.get(key)!r} -> {new.get(key)!r}" for key in keys)
        return "" if snapshot_format.is_close(new, old, cls.tolerance) else f"{old!r} -> {new!r}"

    def matches(self, *, serialized_data: Any, snapshot_data: Any) -> bool:
        new, old = parse_rows(serialized_data), parse_rows(snapshot_data)
        return len(new) == len(old) and not any(map(self.describe_change, new, old))

    def diff_lines(self, serialized_data: Any, snapshot_data: Any) -> Iterator[str]:
        """Yield a summary, then the changed headers, then the changed prompts."""
        new, old = label_rows(parse_rows(serialized_data)), label_rows(parse_rows(snapshot_data))
        changes = dict.fromkeys(old, "pinned, but not given") | {
            label: "not pinned" for label in new if label not in old
        }
        verdicts = []
        for label in filter(new.__contains__, old):
            changes[label] = self.describe_change(new[label], old[label])
            before, after = (
                row.get("verdict") if isinstance(row, dict) else None for row in (old[label], new[label])
            )
            verdicts += [f"{label.removesuffix('header')} {before} -> {after}".strip()] * (before != after)
        labels = sorted(filter(changes.get, changes), key=lambda label: "prompt " in label)
        prompt_labels = [label for label in changes if "prompt " in label]
        unit, compared = ("prompts", prompt_labels) if prompt_labels else ("lines", list(changes))
        verdict_summary = f"Verdict changed: {', '.join(verdicts[:3])}. " if verdicts else ""
        yield f"{verdict_summary}{sum(bool(changes[label]) for label in compared)} of {len(compared)} {unit} differ."
        if not labels:
            yield "The prompts are in another order; --snapshot-update pins it."
        yield from (f"{label}: {changes[label]}" for label in labels[:MAX_DIFF_LINES])
        if len(labels) > MAX_DIFF_LINES:
            yield f"and {len(labels) - MAX_DIFF_LINES} more"

    @classmethod
    def write_snapshot_collection(cls, *, snapshot_collection: SnapshotCollection, **_: Any) -> None:
        """Keep each line that still matches, so that an update's diff shows only what changed."""
        path = Path(snapshot_collection.location)
        old = label_rows(read_rows(path))
        rows = [
            old[label]
            if label in old and not label.endswith("header") and not cls.describe_change(row, old[label])
            else row
            for label, row in label_rows(parse_rows(next(iter(snapshot_collection)).data)).items()
        ]
        store.write_text(path, format_rows(rows, cls.tolerance))


def read_rows(path: Path) -> list[Any]:
    return parse_rows(path.read_text(encoding="utf-8")) if path.exists() else []


class Pinned(SnapshotAssertion):
    attach: Callable[[Any], object]  # receives each pinned value, for the study directory

    def __eq__(self, other: Any) -> bool:
        if rehearsing():  # a stand-in is neither pinned nor compared with the real model's records
            return True
        self.attach(other)
        item, extension = self.test_location.item, self.extension
        path = Path(extension.get_location(test_location=self.test_location, index=self.index))
        is_writing = self.update_snapshots or self.update_new_snapshots_only
        if tier_of(item) == "gpu" and not is_writing and not path.exists():
            item.stash[UNPINNED] = True
            self._post_assert()
            return True
        if isinstance(extension, RecordLines):
            rows = [] if self.update_snapshots else read_rows(path)
            extension.format_1_rows = None if has_header(rows) else rows
        if not (is_equal := super().__eq__(other)):
            item.stash[SNAPSHOT_MISMATCH] = True
        return is_equal


def create_pinned(snapshot: SnapshotAssertion, tolerance: float, attach: Callable[[Any], object]) -> Pinned:
    settings = {"tolerance": tolerance, "is_updating": snapshot.update_snapshots, "__module__": __name__}
    pinned = Pinned(
        session=snapshot.session,
        extension_class=type("RecordLines", (RecordLines,), settings),
        test_location=snapshot.test_location,
        update_snapshots=snapshot.update_snapshots,
        update_new_snapshots_only=snapshot.update_new_snapshots_only,
    )
    pinned.attach = attach
    return pinned
