"""Ladder: the chosen rung, and its test on the held-out prompts."""

from studylib.report.recompute.core import Node, part
from studylib.report.recompute.effect import effect_summary


def accuracy_gained(effect: Node) -> float:
    records = effect["records"]
    before, after = (sum(r[key] == r["answer"] for r in records) for key in ("clean_choice", "edited_choice"))
    return (after - before) / len(records)


def trial_gain(trial: Node) -> float:
    return accuracy_gained(trial["target"]) + min(0, accuracy_gained(trial["collateral"]))


@part("Ladder")
def ladder_summary(node: Node) -> Node:
    gains = [trial_gain(rung["choosing"]) for rung in node["rungs"]]
    chosen = node["rungs"][gains.index(max(gains))]
    trial = chosen["held_out"]
    target = effect_summary(trial["target"])
    spoiled = effect_summary(trial["collateral"]).get("ungated_damage")
    converts = (
        (test := target.get("conversion")) is not None
        and max(test["p_controls"], test["p_prompts"]) <= trial["target"]["gate"]["alpha"]
        and trial_gain(trial) > 0
        and (spoiled is None or target["ungated_conversion"]["lower"] > spoiled["hits"] / spoiled["n"])
    )
    return {"gains": gains, "chosen": chosen["name"], "converts": converts}
