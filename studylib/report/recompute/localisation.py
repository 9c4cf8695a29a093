"""Recovery, Sweep, LensReading, Localisation and Toggle."""

from statistics import fmean

from studylib.report.recompute.core import Node, part
from studylib.report.recompute.effect import effect_summary
from studylib.report.recompute.stats import rate_of

MIN_COMMIT_CLUSTERS = 10


def is_reversed(record: Node, choice: int | None) -> bool:
    return record["status"] in ("weak", "strong") and choice == record["answer"]


def summarize_reversals(records: list[Node]) -> Node:
    hits = [is_reversed(r, choice) for r in records for choice in r["control_choices"]]
    rate = rate_of((is_reversed(r, r["edited_choice"]) for r in records), records)
    return {"reversed": rate, "controls": fmean(hits) if hits else None}


@part("Recovery")
def summarize_recovery(node: Node) -> Node:
    rows, layers = [], []
    for layer, effect in enumerate(node["effects"]):
        restored, damage = (effect_summary(effect).get(key) for key in ("conversion", "damage"))
        flipped = [
            r for r in effect["records"] if is_reversed(r, r["answer"]) and r["clean_choice"] != r["answer"]
        ]
        share = restored and restored["hits"] / restored["n"]
        control = restored and summarize_reversals(flipped)["controls"]
        net = None if control is None else share - control
        rows.append((share, control, net, damage and damage["hits"] / damage["n"]))
        layers += [layer] * ((net or 0) >= 0.3 - 1e-9 and len(flipped) >= MIN_COMMIT_CLUSTERS)
    columns = zip(("restored", "random", "net", "disturbed"), zip(*rows, strict=True), strict=True)
    return {"commit_layer": min(layers, default=None), **dict(columns)}


def reverses_beyond_controls(effect: Node) -> bool:
    test = effect_summary(effect).get("conversion")
    return test is not None and max(test["p_controls"], test["p_prompts"]) <= effect["gate"]["alpha"]


@part("Sweep")
def summarize_sweep(node: Node) -> Node:
    layers = list(zip(node["to_first"], node["to_second"], strict=True))
    records = layers[0][0]["records"] if layers else []
    clusters = len({r["cluster"] for r in records})
    controlled = (
        bool(records) and 1 / (1 + len(records[0]["control_choices"])) <= layers[0][0]["gate"]["alpha"]
    )

    def meets_commit_rule(effect: Node) -> bool:
        rate = summarize_reversals(effect["records"])["reversed"]
        majority = 2 * rate["hits"] >= rate["n"] and "conversion" in effect_summary(effect)
        return majority and (not controlled or reverses_beyond_controls(effect))

    rates = [summarize_reversals(a["records"] + b["records"]) for a, b in layers]
    committed = (layer for layer, both in enumerate(layers[:-1]) if all(map(meets_commit_rule, both)))
    return {
        "clusters": clusters,
        "commit_layer": next(committed, None) if clusters >= MIN_COMMIT_CLUSTERS else None,
        "controlled": controlled,
    } | {key: [rate[key] for rate in rates] for key in ("reversed", "controls")}


@part("LensReading")
def summarize_lens(node: Node) -> Node:
    sides = [[s["by_layer"] for s in node["spreads"] if s["flipped"] == side] for side in (True, False)]
    flipped, stable = ([fmean(layer) for layer in zip(*side, strict=True)] for side in sides)
    both = enumerate(zip(flipped, stable, strict=False))
    divergent = (i for i, (a, b) in both if a > max(2 * b, 1e-3, 0.01 * flipped[-1]))
    layer = next(divergent, None) if min(map(len, sides)) >= MIN_COMMIT_CLUSTERS else None
    return {"flipped": flipped, "stable": stable, "commit_layer": layer}


@part("Localisation")
def summarize_localisation(node: Node) -> Node:
    sweep_layer = summarize_sweep(node["sweep"])["commit_layer"]
    lens_layer = summarize_lens(node["lens"])["commit_layer"]
    depth = len(node["sweep"]["to_first"])
    return {
        "agree": None if None in (sweep_layer, lens_layer) else 20 * abs(sweep_layer - lens_layer) <= depth
    }


@part("Toggle")
def summarize_toggle(node: Node) -> Node:
    return {"reverses": reverses_beyond_controls(node["effect"])} | summarize_reversals(
        node["effect"]["records"]
    )
