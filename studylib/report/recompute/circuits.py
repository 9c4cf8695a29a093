"""Grid, CircuitCheck and SubspaceCheck: shares of a total shift, and their outcomes."""

import math
from statistics import fmean, pstdev

from studylib.report.recompute.core import Node, part, require
from studylib.report.recompute.metrics import derive_lower_limit, metric_summary, read_metric


def list_shifts(effect: Node, name: str) -> list[float]:
    return [row["edited"] - row["clean"] for row in (read_metric(r, name) for r in effect["records"])]


def derive_share(shifts: list[float], total: Node, name: str) -> float | None:
    totals = list_shifts(total, name)
    limit = total["gate"]["threshold"] + 2 * pstdev(totals) / math.sqrt(len(totals))
    require(len(shifts) == len(totals), f"there are {len(shifts)} shifts for {len(totals)} prompts")
    return fmean(shifts) / fmean(totals) if abs(fmean(totals)) > limit else None


def derive_share_outcome(shifts: list[float], total: Node, name: str, min_share: float) -> str:
    totals = list_shifts(total, name)
    if derive_share(shifts, total, name) is not None:
        excess = [(a - min_share * b) / fmean(totals) for a, b in zip(shifts, totals, strict=True)]
        for outcome, sign in (("supported", 1), ("contradicted", -1)):
            if derive_lower_limit([sign * value for value in excess], total["records"]) > 0:
                return outcome
    return "inconclusive"


@part("Grid")
def derive_grid_summary(node: Node) -> Node:
    name, table = node["metric"], node["prompt_shifts"]
    shifts = [[fmean(cell) for cell in row] for row in table]
    shares = [[derive_share(cell, node["total"], name) for cell in row] for row in table]
    confirmed = []
    for (layer, column), test in zip(node["tested_cells"], node["tests"], strict=True):
        metric = metric_summary(test | {"name": name})
        adjusted = max(metric["p_controls"], metric["p_prompts"]) * len(node["tests"])
        is_significant = metric["verdict"] == "effect" and adjusted <= test["gate"]["alpha"]
        if is_significant and metric["shift"] * shifts[layer][column] > 0:
            confirmed.append([layer, column])
    return {
        "shifts": shifts,
        "shares": shares if node["has_donor_total"] and shares[0][0] is not None else None,
        "confirmed_cells": confirmed,
    }


@part("CircuitCheck")
def derive_circuit_summary(node: Node) -> Node:
    name, main = node["metric"], next(iter(node["knockouts"]))
    summary: Node = {"disagreements": []}
    for criterion, key in (("sufficiency", "complement"), ("necessity", "circuit")):
        shares, outcomes, random_shares = {}, {}, []
        for ablation, knockouts in node["knockouts"].items():
            total = knockouts["everything"]
            rows = [list_shifts(knockouts[key], name), *node["random_shifts"][criterion] * (ablation == main)]
            if criterion == "sufficiency":
                rows = [[a - b for a, b in zip(list_shifts(total, name), row, strict=True)] for row in rows]
            shares[ablation], *others = (derive_share(row, total, name) for row in rows)
            outcomes[ablation] = derive_share_outcome(rows[0], total, name, node["min_share"])
            random_shares += others
        count = sum(share >= shares[main] - 1e-4 for share in random_shares)  # type: ignore[operator]
        is_specific = (1 + count) / (1 + len(random_shares)) <= total["gate"]["alpha"]
        summary[criterion] = (
            outcomes[main] if is_specific or outcomes[main] != "supported" else "inconclusive"
        )
        summary |= {f"{criterion}_shares": shares, f"{criterion}_random_shares": random_shares}
        summary["disagreements"] += [criterion] * ({"supported", "contradicted"} <= set(outcomes.values()))
    return summary


@part("SubspaceCheck")
def derive_subspace_summary(node: Node) -> Node:
    name, total = node["metric"], node["direction"]
    lost = [
        a - b for a, b in zip(list_shifts(total, name), list_shifts(node["row_space"], name), strict=True)
    ]
    outcome = derive_share_outcome(lost, total, name, 0.5)
    is_effect = metric_summary(total | {"name": name})["verdict"] == "effect"
    return {
        "illusion": outcome if is_effect or outcome != "supported" else "inconclusive",
        "null_space_share": derive_share(lost, total, name),
    }
