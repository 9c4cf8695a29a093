"""Separation and Firing."""

from statistics import fmean

from studylib.report.recompute.core import Node, part


@part("Separation")
def separation_summary(node: Node) -> Node:
    positive, negative = node["positive"], node["negative"]
    return {
        "difference": fmean(positive) - fmean(negative),
        "auc": fmean((a > b) + (a == b) / 2 for a in positive for b in negative),
        "forced": all(a > 0 for a in positive) and all(b == 0 for b in negative),
    }


@part("Firing")
def firing_summary(node: Node) -> Node:
    peaks = [peak for peak, last in zip(node["earlier"], node["last"], strict=True) if last == 0]
    return {"only_earlier": sum(peak > 0 for peak in peaks), "mean_peak": fmean(node["earlier"])}
