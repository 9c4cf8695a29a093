"""Audit, Clusters and Seeds: flip rates, spread ratios and Cliff's delta."""

import math
from collections import Counter
from itertools import combinations
from statistics import fmean, pstdev, quantiles

from studylib.report.recompute.core import Node, part, require
from studylib.report.recompute.stats import by_cluster, rate_summary


def summarize_flips(clusters: list[tuple[str, list[str]]]) -> Node:
    """From each cluster's right answer and choices."""
    terms: Node = {
        "flips": [(int(len(set(choices)) > 1), 1) for _, choices in clusters],
        "pair_flips": [
            (sum(a != b for a, b in combinations(choices, 2)), math.comb(len(choices), 2))
            for _, choices in clusters
        ],
        "accuracy": [(choices.count(answer), len(choices)) for answer, choices in clusters],
    }
    for name, counts in terms.items():
        hits, n = map(sum, zip(*counts, strict=True))
        terms[name] = rate_summary({"hits": hits, "n": n, "units": n * n // sum(k * k for _, k in counts)})
    return terms


@part("Audit")
def summarize_audit(node: Node) -> Node:
    records = node["scores"]["records"]
    answers, choices = (
        [r["choices"][r[k]].strip().casefold() for r in records] for k in ("answer", "choice")
    )
    clusters = zip(by_cluster(answers, records), by_cluster(choices, records), strict=True)
    return summarize_flips([(answer[0], choice) for answer, choice in clusters]) | {
        "positive_share": choices.count(node["positive"].strip().casefold()) / len(choices),
        "mass": fmean(sum(map(math.exp, r["log_probs"])) for r in records),
    }


@part("Clusters")
def clusters_summary(node: Node) -> Node:
    clusters = node["clusters"]
    rows = [row for c in clusters for row in zip(c["choices"], c["margins"], strict=True)]
    positive, negative = ({choice for choice, margin in rows if sign * margin > 0} for sign in (1, -1))
    require(len(positive) <= 1 and not positive & negative, "the choices contradict the margins")
    numbers = summarize_flips([(c["answer"], c["choices"]) for c in clusters])
    if len(set(means := [fmean(c["margins"]) for c in clusters])) > 1:
        numbers["spread_ratio"] = fmean(pstdev(c["margins"]) for c in clusters) / pstdev(means)
    deciles = quantiles([margin for _, margin in rows], n=10, method="inclusive")
    return numbers | {
        "sweep": [sum(len({m > q for m in c["margins"]}) > 1 for c in clusters) for q in deciles]
    }


def dominance(first: list[float], second: list[float]) -> Node:
    """Cliff's delta, and the share of all divisions into two such groups that are as extreme."""
    values = first + second
    scores = [sum((a > b) - (a < b) for b in values) for a in values]
    ways = Counter({(0, 0): 1})  # to choose so many values with such a total score
    for score in scores:
        ways += Counter(
            {(n + 1, total + score): count for (n, total), count in ways.items() if n < len(first)}
        )
    observed = sum(scores[: len(first)])
    extreme = sum(
        count for (n, total), count in ways.items() if n == len(first) and abs(total) >= abs(observed)
    )
    return {"value": observed / (len(first) * len(second)), "p": extreme / math.comb(len(values), len(first))}


@part("Seeds")
def seeds_summary(node: Node) -> Node:
    summaries = {name: [clusters_summary(run) for run in runs] for name, runs in node["runs"].items()}
    numbers = {}
    for statistic in ("flips", "pair_flips", "accuracy", "spread_ratio"):
        found = {name: [run.get(statistic) for run in runs] for name, runs in summaries.items()}
        if any(None in runs for runs in found.values()):
            continue
        values = {
            name: [x["hits"] / x["n"] if isinstance(x, dict) else x or 0.0 for x in runs]
            for name, runs in found.items()
        }
        numbers[statistic] = {name: {"mean": fmean(v), "sd": pstdev(v)} for name, v in values.items()} | {
            f"{a} against {b}": dominance(values[a], values[b]) for a, b in combinations(values, 2)
        }
    return numbers
