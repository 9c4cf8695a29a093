"""Effect and Scores: statuses, rates, p-values and the verdict."""

from collections import Counter
from statistics import fmean, median

from studylib.report.recompute.core import Node, part, require
from studylib.report.recompute.metrics import (
    group_absolute_shifts,
    is_strong_edit,
    list_active_controls,
    metric_summary,
    passing_records,
)
from studylib.report.recompute.stats import by_cluster, derive_upper_limit, rate_of, sign_flip

STATUSES = ("silent", "lost", "noise", "weak", "strong")


def check_answer(record: Node, choice: int, margin: float) -> None:
    fits = margin >= 0 if choice == record["answer"] else margin <= 0
    require(fits, f"prompt {record['id']!r}: choice {choice} contradicts its margin of {margin}")


def check_status(record: Node, gate: Node) -> None:
    name, status = f"prompt {record['id']!r}", record["status"]
    lowest = max(gate["threshold"], gate["noise_factor"] * record["noise"])
    require(record["floor"] >= lowest * (1 - 1e-6), f"{name}: its floor is below the gate's")
    if record["reach"] <= record["floor"]:
        fits = status in ("silent", "lost", "noise")
    else:
        if "clean_text" in record:
            strong = record["clean_text"] != record["edited_text"]
        else:
            strong = (
                record["choices"] and record["movable"] and record["reach"] >= abs(record["clean_margin"])
            )
        fits = status == ("strong" if strong else "weak")
    require(fits, f"{name}: status {status!r} contradicts its reach, floor and margin")


@part("Scores")
def scores_summary(node: Node) -> Node:
    records = node["records"]
    for r in records:
        check_answer(r, r["choice"], r["margin"])
        best = r["log_probs"][r["choice"]] == max(r["log_probs"])
        require(best, f"prompt {r['id']!r}: choice {r['choice']} is not its likeliest")
    return {"accuracy": rate_of((r["choice"] == r["answer"] for r in records), records)}


def open_to(change: str, records: list[Node]) -> list[Node]:
    """The records on which a conversion, damage or flip could happen."""
    was_right = {"conversion": [False], "damage": [True], "flips": [False, True]}[change]
    return [r for r in records if (r["clean_choice"] == r["answer"]) in was_right]


def is_change(change: str, record: Node, choice: int | None) -> bool:
    moved = choice not in (None, record["clean_choice"])
    return moved and (change != "conversion" or choice == record["answer"])


def change_rate(change: str, records: list[Node]) -> Node:
    return rate_of((is_change(change, r, r["edited_choice"]) for r in records), records)


def controlled_rate(change: str, passing: list[Node]) -> Node:
    controls, records = list_active_controls(passing), open_to(change, passing)
    rate = change_rate(change, records)
    control_hits = [sum(is_change(change, r, r["control_choices"][i]) for r in records) for i in controls]
    excess = (
        sum(
            is_change(change, r, r["edited_choice"]) - is_change(change, r, r["control_choices"][i])
            for i in controls
        )
        for r in records
    )
    return rate | {
        "control_hits": control_hits,
        "p_controls": (1 + sum(hits >= rate["hits"] for hits in control_hits)) / (1 + len(controls)),
        "p_prompts": sign_flip([sum(cluster) for cluster in by_cluster(excess, records)]),
    }


def derive_answer_bias(passing: list[Node]) -> str | None:
    keys = ("answer", "clean_choice", "edited_choice")
    rows = [
        ([c.strip() for c in r["choices"]], *(r["choices"][r[key]].strip() for key in keys)) for r in passing
    ]
    moves = Counter(row[3] for row, r in zip(rows, passing, strict=True) if is_change("flips", r, r[keys[2]]))
    for favored, count in moves.most_common(1):
        offered = [row for row in rows if favored in row[0]]
        errors = [edited == favored for _, answer, _, edited in offered if answer != favored]
        movable = sum(clean != favored for _, _, clean, _ in offered)
        one_way = count >= max(5, 0.9 * moves.total()) and len(errors) < len(offered)
        if one_way and sum(errors) >= 5 and 2 * sum(errors) * movable >= count * len(errors):
            return str(favored)
    return None


def are_unchanged(effect: Node, numbers: Node, *names: str) -> bool:
    """Whether these metrics are null, and the top token is null or within its bound at 95%."""
    verdicts = {name: metric["verdict"] for name, metric in numbers["metrics"].items()}
    if verdicts.get("top1") == "underpowered":
        limit = derive_upper_limit(group_absolute_shifts(effect["records"], "top1"), 1, 0.95)
        verdicts["top1"] = "null" if limit <= effect["gate"]["null_top1_shift"] else "underpowered"
    return all(verdicts.get(name, "null") == "null" for name in (*names, "top1"))


def derive_answer_verdict(effect: Node, numbers: Node) -> str:
    gate, passing, flips = effect["gate"], passing_records(effect), numbers["flips"]
    if max(flips["p_controls"], flips["p_prompts"]) <= gate["alpha"]:
        return "effect"
    frequent = flips["lower"] > gate["change_rate"] + 1e-9
    flipped = {r["cluster"] for r in passing if r["edited_choice"] != r["clean_choice"]}
    if frequent or 0.5 ** len(flipped) <= gate["alpha"]:
        if 1 / (1 + len(flips["control_hits"])) > gate["alpha"]:
            return "uncontrolled"
        return "nonspecific" if frequent else "underpowered"
    if not is_strong_edit(effect) or not are_unchanged(effect, numbers, "margin", "loss"):
        return "underpowered"
    rates = [numbers[key] for key in ("conversion", "damage", "flips") if numbers.get(key, {}).get("hits")]
    rates.append(change_rate("flips", [r for r in passing if r["status"] == "strong"]))
    if "margin" in numbers["metrics"]:
        groups = filter(None, (open_to(change, passing) for change in ("conversion", "damage")))
        largest = max(fmean(abs(r["edited_margin"] - r["clean_margin"]) for r in group) for group in groups)
        valid = largest <= numbers["metrics"]["margin"]["bound"]
    else:  # generated text: the scoring function must be able to accept a reply
        valid = any(r["answer"] in (r["clean_choice"], r["edited_choice"]) for r in effect["records"])
    return (
        "null" if valid and all(rate["upper"] < gate["null_flip_rate"] for rate in rates) else "underpowered"
    )


def answers_the_task(effect: Node) -> bool:
    records = effect["records"]
    texts = {r["choices"][r[key]].strip() for r in records for key in ("clean_choice", "edited_choice")}
    right = len(open_to("damage", records))
    mixed = len(records) <= 5 * right <= 4 * len(records) and len({r["cluster"] for r in records}) >= 20
    heard = median(r["mass"] for r in records) >= effect["gate"]["least_mass"]
    return heard and not (mixed and len(texts) == 1)


@part("Effect")
def effect_summary(node: Node) -> Node:
    records, passing = node["records"], passing_records(node)
    is_generated, has_choices = "clean_text" in records[0], all(r["choices"] for r in records)
    names = ["margin"] * (has_choices and not is_generated) + list(records[0]["metrics"])
    for r in records:
        check_status(r, node["gate"])
        for kind in ("clean", "edited"):
            if "margin" in names:
                check_answer(r, r[f"{kind}_choice"], r[f"{kind}_margin"])
            elif has_choices and "score" in names:
                check_answer(r, r[f"{kind}_choice"], r["metrics"]["score"][kind] - 0.5)
    numbers: Node = {
        "verdict": "underpowered" if passing else "no-op",
        "counts": {status: sum(r["status"] == status for r in records) for status in STATUSES},
        "logit_delta": max(r["logit_delta"] for r in records),
        "metrics": {name: metric_summary(node | {"name": name}) for name in names},
    }
    for change in ("conversion", "damage", "flips") if has_choices else ():
        if ungated := open_to(change, records):
            numbers[f"ungated_{change}"] = change_rate(change, ungated)
        if open_to(change, passing) and answers_the_task(node):
            numbers[change] = controlled_rate(change, passing)
    if passing and "margin" in names:
        numbers["margin_shift"] = fmean(r["edited_margin"] - r["clean_margin"] for r in passing)
    if "flips" in numbers:
        numbers["verdict"] = derive_answer_verdict(node, numbers)
        if (bias := derive_answer_bias(passing)) is not None:
            numbers["answer_bias"] = bias
            numbers.get("conversion", {})["p_prompts"] = 1.0
    elif not passing and any(metric["verdict"] == "compensated" for metric in numbers["metrics"].values()):
        numbers["verdict"] = "compensated"
    elif not has_choices:
        verdict = numbers["metrics"]["score" if is_generated else "loss"]["verdict"]
        if verdict != "null" or are_unchanged(node, numbers, "kl"):
            numbers["verdict"] = verdict
    if node["family_size"] > 1:
        tests = ({"flips": numbers["flips"]} if "flips" in numbers else {}) | numbers["metrics"]
        numbers["adjusted_p_values"] = {
            name: min(1.0, node["family_size"] * max(test["p_controls"], test["p_prompts"]))
            for name, test in tests.items()
        }
    return numbers
