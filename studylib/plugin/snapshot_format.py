"""The rows of a snapshot, and their comparison: exact on verdicts and answers, tolerant on floats."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import is_dataclass
from functools import partial
from typing import Any

from studylib.evidence import store
from studylib.evidence.effect import Effect
from studylib.evidence.gate import Gate
from studylib.evidence.records import Question, Record, Reply
from studylib.plugin.claims import get_children

PREVIEW_LENGTH = 24  # characters of a prompt's text
PROBABILITY_KEY = re.compile(r"p|p_.*|.*_p|.*p_?val(ue)?s?|adjusted|mass")  # compared on a log scale
MAX_RATIO = 1e3  # between two other plain values, however small both are
MAX_TIE_DISTANCE = 1e-3  # of a margin or reach from its threshold, whatever the tolerance
# Values that may be rounding noise around zero, so that their ratio means nothing.
MEASURED_KEYS = re.compile(r".*(margin|reach|size|shift|interval|delta|log_probs|kl|loss|score)s?")
# Not compared with a snapshot of format 1.
UNPINNED_FIELDS = {
    Record: (
        "noise",
        "floor",
        "control_choices",
        "control_margins",
    ),  # they depend on rounding and on the draw
    Reply: ("clean_margin", "edited_margin"),
    Gate: ("null_margin_share",),  # its default has changed
}


def build_rows(value: Any) -> list[Any]:
    """Return, for each result in `value`, a header and one row a prompt. Plain data has one row an item."""
    if not contains_records(value):
        return store.plain(list(value) if isinstance(value, list | tuple) else [value])
    first, *others = store.plain(list(iterate_rows(value, "")))
    return [{"snapshot": store.FORMAT_VERSION} | first, *others]


def contains_records(value: Any) -> bool:
    return isinstance(value, Question) or any(map(contains_records, get_children(value).values()))


def iterate_rows(value: Any, path: str) -> Iterator[dict[str, Any]]:
    header = {"result": path} if path else {}
    records = [value] if isinstance(value, Question) else value
    if isinstance(value, Effect):
        yield from iterate_effect_rows(value, header | {"edit": value.edit})
    elif isinstance(records, list | tuple) and all(isinstance(record, Record) for record in records):
        yield from iterate_effect_rows(Effect("", tuple(records)), header | {"gate": "default"})
    elif isinstance(records, list | tuple) and all(isinstance(record, Question) for record in records):
        yield header | {"prompts": len(records)}
        yield from map(build_prompt_row, records)
    else:
        children = get_children(value)
        results = {key: child for key, child in children.items() if contains_records(child)}
        summary = value.summary() if callable(getattr(value, "summary", None)) else {}
        decisions = {key: item for key, item in summary.items() if isinstance(item, str | int | None)}
        values = {str(key): child for key, child in children.items() if key not in results}
        yield header | ({"values": values | decisions} if values or decisions else {})
        for key, child in results.items():
            yield from iterate_rows(child, f"{path}/{key}")


def iterate_effect_rows(effect: Effect, header: dict[str, Any]) -> Iterator[dict[str, Any]]:
    counts = [f"{count} {status}" for status, count in effect.counts.items() if count]
    counts += [f"{change} {rate.hits} of {rate.n}" for change, rate in effect.rates.items()]
    yield header | {"verdict": effect.verdict, "counts": ", ".join(counts)}
    # Bare records do not say whether the edit was complete, which a metric's verdict depends on.
    for name, metric in effect.metrics.items() if "edit" in header else ():
        yield {"metric": name, "verdict": metric.verdict, "shift": metric.shift, "interval": metric.interval}
    yield from map(build_prompt_row, effect.records)


def build_prompt_row(record: Question) -> dict[str, Any]:
    """`prompt` ends with a hash of the text, choices and cluster. A pair of values is (clean, edited)."""
    digest = store.digest([record.text, record.choices, record.cluster])[:6]
    row = {"id": record.id, "prompt": f"{record.text[:PREVIEW_LENGTH]} #{digest}", "answer": record.answer}
    if not isinstance(record, Record):
        return row | {k: v for k, v in get_children(record).items() if k not in Question.__dataclass_fields__}
    row |= {"status": record.status, "choice": (record.clean_choice, record.edited_choice)}
    if record.clean_margin is not None:
        row["margin"] = record.clean_margin, record.edited_margin
    else:
        row |= {
            name: (values.clean, values.edited) for name, values in record.metrics.items() if name not in row
        }
    if isinstance(record, Reply):
        row["reply"] = record.clean_text, record.edited_text
    return row | {"reach": record.reach, "size": record.size}


def format_rows(rows: list[Any], tolerance: float) -> str:
    """Return JSON lines. Measurements are rounded to a tenth of `tolerance`, other floats to 7 digits or more."""
    decimals = 1 - math.floor(math.log10(tolerance or 1e-16))
    lines = []
    for row in rows:
        is_measurement = has_header(rows) and row.keys() & {"prompt", "metric"}
        spec = f".{max(4, decimals)}f" if is_measurement else f".{max(7, decimals + 1)}g"
        rounded = json.loads(json.dumps(row), parse_float=partial(round_float, spec))
        lines.append(json.dumps(rounded) + "\n")
    return "".join(lines)


def round_float(spec: str, text: str) -> float:
    return float(format(float(text), spec))


def parse_rows(text: Any) -> list[Any]:
    return [json.loads(line) for line in text.splitlines()]


def has_header(rows: list[Any]) -> bool:
    return bool(rows) and isinstance(rows[0], dict) and rows[0].get("snapshot") == store.FORMAT_VERSION


def label_rows(rows: list[Any]) -> dict[str, Any]:
    """Key each row by its result and prompt id, so that rows pair up after an insertion."""
    labelled: dict[str, Any] = {}
    prefix = ""
    for index, row in enumerate(rows):
        keys = row if isinstance(row, dict) else {}
        prefix = f"{keys['result']}: " if "result" in keys and has_header(rows) else prefix
        if "id" in keys:
            label = f"{prefix}prompt {keys['id']!r}"
        elif has_header(rows):
            label = prefix + (f"metric {keys['metric']!r}" if "metric" in keys else "header")
        else:
            label = f"line {index + 1}"
        labelled[f"{label} (line {index + 1})" if label in labelled else label] = row
    return labelled


def is_close(new: Any, old: Any, tolerance: float, key: str = "") -> bool:
    """Compare two JSON values named `key`, within a relative or absolute `tolerance`."""
    if isinstance(new, dict) and isinstance(old, dict):
        return new.keys() == old.keys() and all(is_close(new[k], old[k], tolerance, k) for k in new)
    if isinstance(new, list) and isinstance(old, list):
        return len(new) == len(old) and all(
            is_close(a, b, tolerance, key) for a, b in zip(new, old, strict=True)
        )
    if not (isinstance(new, float) and isinstance(old, float)):
        return bool(new == old)
    if new >= 0 and old >= 0 and PROBABILITY_KEY.fullmatch(key):
        new_log, old_log = (math.log(max(p, 1e-300)) for p in (new, old))
        return math.isclose(new_log, old_log, rel_tol=10 * tolerance, abs_tol=10 * tolerance)
    if new > 0 and old > 0 and not MEASURED_KEYS.fullmatch(key) and not 1 / MAX_RATIO < new / old < MAX_RATIO:
        return False
    return math.isclose(new, old, rel_tol=tolerance, abs_tol=tolerance) or repr(new) == repr(old)  # NaN


def find_changed_keys(new: dict[str, Any], old: dict[str, Any], tolerance: float) -> list[str]:
    """Compare two rows. A status or choice may differ only where it was within rounding of its threshold."""
    keys = [
        k for k in old | new if k not in new or k not in old or not is_close(new[k], old[k], tolerance, k)
    ]
    if "verdict" in new and new.keys() & {"edit", "gate"}:  # the counts follow from the prompts' rows
        return [] if keys == ["counts"] else keys
    if new.get("metric") == "top1":  # one tie moves its shift by a whole prompt
        return [key for key in keys if key not in ("shift", "interval")]
    if keys and set(keys) <= {"status", "choice"} and new.keys() & old.keys() >= {"prompt", "reach", *keys}:
        tolerance = min(tolerance, MAX_TIE_DISTANCE)
        margins, statuses = old.get("margin", [math.inf] * 2), {new["status"], old["status"]}
        choices = zip(margins, new["choice"], old["choice"], strict=True)
        is_tied = {
            "choice": all(a == b or abs(margin) <= tolerance for margin, a, b in choices),
            "status": (statuses == {"weak", "strong"} and abs(old["reach"] - abs(margins[0])) <= tolerance)
            or (statuses == {"noise", "weak"} and old["reach"] <= 2 * tolerance),
        }
        return [key for key in keys if not is_tied[key]]
    return keys


def build_format_1_rows(value: Any, old_rows: list[Any]) -> list[Any]:
    """Return the rows of `value` as format 1 had them, without the fields that were added since."""

    def select_fields(item: Any, old: Any) -> Any:
        children = get_children(item)
        if isinstance(item, list | tuple):
            old_items = dict(enumerate(old)) if isinstance(old, list) else {}
            return [select_fields(child, old_items.get(index)) for index, child in children.items()]
        if not (children and isinstance(old, dict)):
            return item
        if not is_dataclass(item):
            return {key: select_fields(child, old.get(str(key))) for key, child in children.items()}
        skipped = [key for cls, keys in UNPINNED_FIELDS.items() if isinstance(item, cls) for key in keys]
        return {
            key: old_child if key in skipped else select_fields(children.get(key), old_child)
            for key, old_child in old.items()
        }

    value = getattr(value, "records", value)
    return store.plain(select_fields(value if isinstance(value, list | tuple) else [value], old_rows))
