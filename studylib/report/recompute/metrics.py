"""MetricEffect: shifts, intervals, p-values and the verdict."""

import math
from statistics import fmean, median
from typing import Any

from studylib.report.recompute.core import Node, part
from studylib.report.recompute.stats import by_cluster, count_units, derive_upper_limit, quantized_sign_flip


def passing_records(effect: Node) -> list[Node]:
    return [r for r in effect["records"] if r["status"] in ("weak", "strong")]


def list_active_controls(passing: list[Node]) -> list[int]:
    columns = enumerate(zip(*(r["control_choices"] for r in passing), strict=True))
    return [i for i, column in columns if sum(c is not None for c in column) >= len(passing) / 2]


def is_strong_edit(effect: Node) -> bool:
    passing = passing_records(effect)
    count = sum(r["status"] == "strong" for r in passing)
    return count > 0 and count >= effect["gate"]["null_strong_share"] * len(passing)


def read_metric(record: Node, name: str) -> Any:
    if name != "margin":
        return record["metrics"][name]
    values = {key: record[f"{key}_margin"] for key in ("clean", "edited", "direct")}
    return values | {"controls": record["control_margins"]}


def group_absolute_shifts(records: list[Node], name: str) -> list[list[float]]:
    """By cluster, over the prompts and tokens that the edit can reach."""
    is_mean = name in ("loss", "kl", "top1")
    arrived = [r for r in records if r["status"] not in ("silent", "lost") and (r["coverage"] or not is_mean)]
    rows = ((read_metric(r, name), r["coverage"] if is_mean else 1) for r in arrived)
    return by_cluster((abs(row["edited"] - row["clean"]) / share for row, share in rows), arrived)


def get_sign(value: float) -> int:
    return (value > 0) - (value < 0)


def derive_lower_limit(values: list[float], records: list[Node], minimum: float = -math.inf) -> float:
    return -derive_upper_limit(by_cluster((-value for value in values), records), -minimum)


def derive_metric_p_values(effect: Node, name: str, shifts: list[float]) -> Node:
    records, shift = effect["records"], fmean(shifts)
    rows = [read_metric(r, name) for r in records]
    active = list_active_controls(passing_records(effect))
    columns = [[row["controls"][i] - row["clean"] for row in rows] for i in active]
    means = [fmean(column) for column in columns]
    excess = [get_sign(shift) * value for value in shifts]
    for mean, column in zip(means, columns, strict=True):
        weight = get_sign(mean) / len(active)
        excess = [value - weight * control for value, control in zip(excess, column, strict=True)]
    sums = [sum(cluster) for cluster in by_cluster(excess, records)]
    one_sided = quantized_sign_flip(sums, 1e-6 * max(map(abs, shifts))) if shift else 1.0
    return {
        "p_controls": (1 + sum(abs(mean) >= abs(shift) * (1 - 1e-9) for mean in means)) / (1 + len(active)),
        "p_prompts": min(1.0, one_sided * (1 if name == "kl" else 2)),
    }


def is_compensated(records: list[Node], direct: list[float], shifts: list[float], bound: float) -> bool:
    sign = get_sign(fmean(direct))
    gaps = [
        (sign * d - bound, sign * d / 4 - s, sign * d / 4 + s) for d, s in zip(direct, shifts, strict=True)
    ]
    return all(
        fmean(gap) > 0 and derive_lower_limit(list(gap), records) > 0 for gap in zip(*gaps, strict=True)
    )


@part("MetricEffect")
def metric_summary(node: Node) -> Node:
    name, records, gate = node["name"], node["records"], node["gate"]
    rows = [read_metric(r, name) for r in records]
    shifts = [row["edited"] - row["clean"] for row in rows]
    direct = [row["direct"] - row["clean"] for row in rows if row["direct"] is not None]
    is_rate = name == "top1" or ("clean_text" in records[0] and bool(records[0]["choices"]))
    bound = {
        "margin": gate["null_margin_share"] * median(abs(row["clean"]) for row in rows),
        "loss": gate["null_loss_shift"],
        "kl": gate["null_kl"],
        "top1": gate["null_top1_shift"],
    }.get(name, gate["metric_bounds"].get(name, gate["null_flip_rate"] if is_rate else None))
    shift, maximum, exponent = fmean(shifts), 1 if is_rate else math.inf, 2 if name == "kl" else 1
    low = derive_lower_limit(shifts, records, 0 if name == "kl" else -maximum)
    high = derive_upper_limit(by_cluster(shifts, records), maximum, exponent=exponent)
    sizes = group_absolute_shifts(records, name)
    confidence = 0.99 if is_rate else 0.999 if name == "kl" else 0.975
    enough = bool(sizes) and count_units(sizes) >= 5
    limit = derive_upper_limit(sizes, maximum, confidence, exponent) if enough else math.inf
    tests, nonzero = derive_metric_p_values(node, name, shifts), not low <= 0 <= high
    controlled = 1 / (1 + len(list_active_controls(passing_records(node)))) <= gate["alpha"]
    has_direct, bounded = len(direct) == len(rows), enough and bound is not None
    is_vacuous = "clean_text" in records[0] and not any(row["clean"] or row["edited"] for row in rows)
    within = bounded and limit * (1 + 1e-6) <= bound and not (is_rate and (nonzero or is_vacuous))
    conditions = {
        "compensated": bounded and has_direct and is_compensated(records, direct, shifts, bound),
        "no-op": not passing_records(node),
        "null": within and (node["complete"] or is_strong_edit(node)),
        "effect": max(tests.values()) <= gate["alpha"],
        "nonspecific" if controlled else "uncontrolled": nonzero,
        "underpowered": True,
    }
    return tests | {
        "verdict": next(verdict for verdict, holds in conditions.items() if holds),
        "clean": fmean(row["clean"] for row in rows),
        "edited": fmean(row["edited"] for row in rows),
        "shift": shift,
        "interval": [low, high],
        "opposing_share": fmean(value * get_sign(shift) < 0 for value in shifts),
        "direct_shift": fmean(direct) if has_direct else None,
        "bound": bound,
        "absolute_limit": limit,
    }
