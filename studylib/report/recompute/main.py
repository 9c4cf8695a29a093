"""Checks a study directory: each result against its records, each claim against its results, and every file."""

import hashlib
import json
import math
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from studylib.report.recompute.core import PARTS, Mismatch, Node, require


def remove_container_tags(node: Node) -> Any:
    if "$dict" in node:
        return {
            json.dumps(key) if isinstance(key, list | dict) else key: value for key, value in node["$dict"]
        }
    return node.get("$list", node)


def iterate_results(node: Any, location: str) -> Iterator[tuple[str, Node]]:
    """Yield each node that has a summary or records, with its key path below `location`."""
    if isinstance(node, dict):
        node = remove_container_tags(node)
    if isinstance(node, dict) and ("$summary" in node or "records" in node):
        yield location, node
    if isinstance(node, dict | list):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            if key not in ("$summary", "$curves") and isinstance(child, dict | list):
                yield from iterate_results(child, f"{location}/{key}")


def hash_file(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def compare_numbers(stated: Any, derived: Any, location: str) -> None:
    if isinstance(stated, dict) and isinstance(derived, dict) and stated.keys() == derived.keys():
        for key in stated:
            compare_numbers(stated[key], derived[key], f"{location}.{key}")
    elif isinstance(stated, list) and isinstance(derived, list) and len(stated) == len(derived):
        for i, value in enumerate(stated):
            compare_numbers(value, derived[i], f"{location}[{i}]")
    else:
        same = repr(stated) == repr(derived) or stated == derived
        if isinstance(stated, float) and isinstance(derived, int | float):
            same = same or math.isclose(stated, derived, rel_tol=1e-6, abs_tol=1e-9)
        require(same, f"{location} is stated as {stated!r}, but the records give {derived!r}")


def format_headline(numbers: Any) -> str:
    """The verdict and the gated rates among `numbers`."""
    if not isinstance(numbers, dict):
        return ""
    if numbers.keys() >= {"hits", "n", "lower", "upper"}:
        return "{hits} of {n} ({lower:.4f} to {upper:.4f})".format(**numbers)
    rates = {key: format_headline(value) for key, value in numbers.items() if not key.startswith("ungated")}
    words = [f"{key} {value}" for key, value in numbers.items() if isinstance(value, str)]
    return "; ".join(words + [f"{key} {text}" for key, text in rates.items() if text])


def check_result(path: Path, name: str, verdicts: dict[str, Any]) -> None:
    """Derive each summary in the file, and add the verdict of each of its results, or None, to `verdicts`."""
    text = path.read_text(encoding="utf-8")
    for location, node in iterate_results(
        json.loads(text, object_hook=remove_container_tags)["result"], name
    ):
        verdicts |= {location: None, f"{location}/records": None}
        tag = node.get("$type", "")
        if "$summary" in node and ":" in tag:  # the import path of a user's class
            print(f"unchecked {location}: this script cannot derive the summary of a {tag}")
        elif "$summary" in node:
            require(tag in PARTS, f"this script has no part for {tag}")
            derived = json.loads(json.dumps(PARTS[tag](node)))
            compare_numbers(node["$summary"], derived, location)
            if tag in ("Effect", "MetricEffect"):
                verdicts[location] = derived["verdict"]
                verdicts |= {
                    f"{location}/metrics/{k}": m["verdict"] for k, m in derived.get("metrics", {}).items()
                }
            print(f"ok        {location}: {format_headline(derived)}")
    document = json.loads(text)
    require(
        hash_json(document["result"]) == document["sha256"],
        "the records were changed after they were written",
    )


def check_claim(row: Node, verdicts: dict[str, Any]) -> None:
    for location in row["results"]:
        require(location in verdicts, f"its result {location} is missing")
        verdict = verdicts[location]
        require(
            not verdict or f"{verdict}: " in row["measured"],
            f"it does not state the verdict of {location}, {verdict}",
        )


def check_index(directory: Path, study: Node) -> None:
    content = {key: value for key, value in study.items() if key != "sha256"}
    require(hash_json(content) == study["sha256"], "it was changed after it was written")
    listed = {*study.get("files", ()), *(f"records/{name}.json" for name in study["results"])}
    present = {path.relative_to(directory).as_posix() for path in directory.glob("records/**/*.json")}
    require(present <= listed, f"it does not list {sorted(present - listed)}")


def check_file(path: Path, checksum: str) -> None:
    require(hash_file(path) == checksum, "it was changed or replaced after the run")


def check_study(directory: Path) -> int:
    """Print a line for each result and each mismatch, and return the exit status."""
    study = json.loads((directory / "study.json").read_text(encoding="utf-8"))
    if study["rehearsal"]:
        print("REHEARSAL on stand-in models: none of this is a reproduction.")
    names, rows, checksums = study["results"], study.get("claims", ()), study.get("checksums", {})
    verdicts: dict[str, Any] = {}
    checks = [
        *(
            (name, partial(check_result, directory / "records" / f"{name}.json", name, verdicts))
            for name in names
        ),
        *((f"claim {row['claim']!r}", partial(check_claim, row, verdicts)) for row in rows),
        *((name, partial(check_file, directory / name, checksum)) for name, checksum in checksums.items()),
        ("study.json", partial(check_index, directory, study)),
    ]
    mismatch_count = 0
    for label, check in checks:
        try:
            check()
        except (Mismatch, OSError, ValueError, LookupError, TypeError, ArithmeticError) as error:
            print(f"MISMATCH  {label}: {error}")
            mismatch_count += 1
    print(
        f"{mismatch_count} mismatches in {len(names)} results, {len(rows)} claims and {len(checksums)} files."
    )
    return int(mismatch_count > 0 or not (names or rows))


if __name__ == "__main__":
    sys.exit(check_study(Path(__file__).parent))
