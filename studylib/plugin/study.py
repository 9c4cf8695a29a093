"""The `study` fixture: results that are computed once a run and stored."""

import json
import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock

from studylib.evidence import store
from studylib.evidence.records import Question
from studylib.plugin.inputs import Inputs
from studylib.plugin.paths import format_note_value, redact_paths
from studylib.report.recompute import build_script
from studylib.report.recompute.main import hash_file, iterate_results

GENERATED_FILES = ("study.json", "report.html", "recompute.py")
SCRATCH = ".scratch"  # state that workers share; a finished run directory does not have it


class Study:
    """`dir` is this run's own directory. Its files move to --study-dir when the run ends."""

    def __init__(self, directory: Path, *, rehearsal: bool = False) -> None:
        self.dir = directory
        self._rehearsal = rehearsal

    def get_fingerprint_inputs(self) -> None:
        """A name has one result in a run, so a study's state is no input of a computation."""

    def keep[T](self, name: str, compute: Callable[[], T], *, inputs: object = None) -> T:
        """Return `compute()`, as read back from records/`name`.json. No result of an earlier run is used.

        A later call with `name`, from any worker, skips `compute` if its code and every value that it reads
        are provably unchanged. Otherwise it computes again, and raises ValueError if the result differs.
        `inputs` declares all that the result depends on; it is then compared in place of `compute`.
        """
        __tracebackhide__ = True
        if any(not part.strip() or part.startswith(".") for part in name.split("/")) or "\\" in name:
            raise ValueError(f'study.keep: name must look like "study/small/arm"; got {name!r}.')
        current, path = Inputs(compute, inputs), self._get_record_path(name)
        with self._lock(f"result {name}"):
            entry_path = self._get_scratch_path("results", name)
            calls = json.loads(entry_path.read_bytes())["calls"] if entry_path.exists() else []
            differences = [current.find_differences(*call) for call in calls]
            if all(differences):
                result = compute()
                calls.append((current.fingerprints, current.find_non_inputs()))
                if not differences:
                    self._preserve_test_file(path)
                    store.save(result, path)
                elif store.digest(store.encode(result)) != store.digest(store.read(path)):
                    raise ValueError(
                        f"study.keep: name {name!r} was already used with different inputs "
                        f"({', '.join(differences[0])}). "
                        f"Use a unique name, such as '{name}/{{model_id}}'."
                    )
                store.write_text(entry_path, json.dumps({"name": name, "calls": calls}))
                self.write_index()
        return store.load(path, trusted=True)

    def note(self, source: Any) -> None:
        """Add a dict, or a Subject's `describe()`, to the provenance."""
        facts = source.describe() if hasattr(source, "describe") else source
        if not isinstance(facts, dict):
            raise TypeError(f"study.note: source must be a dict or a Subject; got {source!r}.")
        facts = redact_paths(json.loads(json.dumps(facts, default=format_note_value)))
        store.write_text(self._get_scratch_path("notes", facts), json.dumps(facts))

    def attach(self, test_name: str, value: Any) -> list[str]:
        """Queue the results in a claimed or pinned `value` for `store_attached`, and return their digests.

        A dataclass that only contains results, such as a `Rung`, is stored but has no location or digest.
        """
        nodes = dict(encode_results(value))
        if nodes:
            entry = {"name": re.sub(r"[^\w=,\[\]-]+", "_", test_name)[:100], "nodes": nodes}
            store.write_text(self._get_scratch_path("attached", entry), json.dumps(entry))
        return [get_result_digest(node) for node in nodes.values() if node.keys() & {"$summary", "records"}]

    def store_attached(self) -> dict[str, str]:
        """Store the attached results that no kept result contains. Return every result's location by digest."""
        locations: dict[str, str] = {}

        def add_locations(name: str) -> None:
            for location, node in iterate_results(store.read(self._get_record_path(name)), name):
                locations.setdefault(get_result_digest(node), location)
                locations.setdefault(
                    get_result_digest({"records": node.get("records")}), f"{location}/records"
                )
                for metric in node["$summary"].get("metrics", ()) if node.get("$type") == "Effect" else ():
                    digest = get_result_digest(node | {"$type": "MetricEffect", "name": metric})
                    locations.setdefault(digest, f"{location}/metrics/{metric}")

        entries = self._read_scratch("attached")
        for name in self._get_result_names() if entries else ():
            add_locations(name)
        # The largest first, so that a result precedes its parts.
        for entry in sorted(entries, key=lambda entry: (-len(json.dumps(entry["nodes"])), entry["name"])):
            nodes = {
                key: node
                for key, node in entry["nodes"].items()
                if any(get_result_digest(result) not in locations for _, result in iterate_results(node, key))
            }
            if nodes:
                names = (entry["name"] + (f"-{i}" if i > 1 else "") for i in count(1))
                name = next(name for name in names if not self._get_record_path(name).exists())
                store.write(nodes.get("", nodes), self._get_record_path(name))
                store.write_text(self._get_scratch_path("results", name), json.dumps({"name": name}))
                add_locations(name)
        return locations

    def write_index(self, **facts: Any) -> None:
        """Write study.json, with its own checksum, and recompute.py for the results so far."""
        with self._lock("index"):
            index = {"studylib": store.FORMAT_VERSION, "rehearsal": self._rehearsal, **facts}
            index |= {
                "notes": sorted(self._read_scratch("notes"), key=json.dumps),
                "results": self._get_result_names(),
            }
            index["sha256"] = store.digest(index)
            self._write_generated("study.json", json.dumps(index, indent=1, ensure_ascii=False) + "\n")
            self._write_generated("recompute.py", build_script())

    def preserve_test_files(self) -> None:
        """Move to test-files/ whatever a test wrote under the names of the generated files."""
        for name in GENERATED_FILES:
            self._preserve_test_file(self.dir / name)

    def _write_generated(self, name: str, text: str) -> None:
        self._preserve_test_file(self.dir / name)
        store.write_text(self.dir / name, text)
        store.write_text(self._get_scratch_path("generated", name), hash_file(self.dir / name))

    def _preserve_test_file(self, path: Path) -> None:
        name = path.relative_to(self.dir).as_posix()
        marker = self._get_scratch_path("generated", name)
        if path.exists() and not (marker.exists() and marker.read_text() == hash_file(path)):
            target = self.dir / "test-files" / name
            target.parent.mkdir(parents=True, exist_ok=True)
            path.rename(
                target.with_stem(f"{target.stem}-{uuid.uuid4().hex[:8]}") if target.exists() else target
            )

    def _get_result_names(self) -> list[str]:
        return sorted(entry["name"] for entry in self._read_scratch("results"))

    def _get_record_path(self, name: str) -> Path:
        return self.dir / "records" / f"{name}.json"

    def _get_scratch_path(self, kind: str, key: Any) -> Path:
        return self.dir / SCRATCH / kind / f"{store.digest(key)}.json"

    def _read_scratch(self, kind: str) -> list[Any]:
        return [json.loads(path.read_bytes()) for path in sorted((self.dir / SCRATCH / kind).glob("*.json"))]

    def _lock(self, name: str) -> FileLock:
        return FileLock(self.dir / SCRATCH / f"{store.digest(name)}.lock")


def get_result_digest(node: dict[str, Any]) -> str:
    """A metric has the same digest alone as inside its effect."""
    ignored_keys = ("$summary", "$curves", *["edit"] * (node.get("$type") == "MetricEffect"))
    return store.digest(sorted((str(key), item) for key, item in node.items() if key not in ignored_keys))


def encode_results(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each encoded result in `value`, with its key path. A lone rate is shown in full by its claim."""
    if isinstance(value, list | tuple) and value and all(isinstance(item, Question) for item in value):
        yield key, {"records": store.encode(tuple(value))}
    elif isinstance(value, Mapping | list | tuple):
        for index, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from encode_results(item, f"{key}/{index}".lstrip("/$"))
    elif is_dataclass(type(value)):
        with suppress(TypeError):  # it holds a value that cannot be stored, such as a tensor
            node = store.encode(value)
            if node["$type"] != "Rate" and any(iterate_results(node, key)):
                yield key, node
