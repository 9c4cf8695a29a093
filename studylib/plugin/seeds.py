"""--training-seeds: repeats each test that uses `training_seed`, and merges its rows into one."""

import re
from argparse import ArgumentTypeError
from collections import Counter, defaultdict

from studylib.plugin.claims import NEGATIVE_OUTCOMES, POSITIVE_OUTCOMES, Row

SEED_ID = re.compile(r"training_seed_(\d+)-|-?training_seed_(\d+)")


def parse_seeds(text: str) -> list[int]:
    seeds = [int(part) for part in text.split(",") if part.strip().isdecimal()]
    if len(set(seeds)) != text.count(",") + 1:
        raise ArgumentTypeError(f"expected distinct non-negative integers, as in 0,1,2,3,4; got {text!r}")
    return seeds


def format_seed_id(seed: int) -> str:
    return f"training_seed_{seed}"


def merge_seed_rows(rows: list[Row]) -> list[Row]:
    """Replaces the rows of one claim on several training seeds by one row. Other rows are unchanged."""
    groups: dict[object, dict[int, Row]] = defaultdict(dict)
    repeats: Counter[tuple[str, str]] = Counter()  # a test may state one text twice
    for index, row in enumerate(rows):
        if match := SEED_ID.search(row["case"]):
            repeats[row["test"], row["claim"]] += 1
            key = SEED_ID.sub("", row["test"]), row["claim"], repeats[row["test"], row["claim"]]
            groups[key][int(match[1] or match[2])] = row
        else:
            groups[index][0] = row
    return [merge_group(group) if len(group) > 1 else next(iter(group.values())) for group in groups.values()]


def merge_group(rows: dict[int, Row]) -> Row:
    """An outcome stands if all seeds were untestable, or if its share of the seeds is clearly above a half."""
    from studylib.evidence.findings import judge_rate
    from studylib.evidence.stats import Rate

    counts = Counter(row["outcome"] for row in rows.values())
    outcome, count = counts.most_common(1)[0]
    positive_count = sum(counts[name] for name in POSITIVE_OUTCOMES)
    note = ", ".join(f"{name} on {n}" for name, n in counts.most_common())
    if outcome in (*POSITIVE_OUTCOMES, *NEGATIVE_OUTCOMES):
        note = f"holds on {positive_count} of {len(rows)} seeds ({note})"
        if not (majority := judge_rate(Rate(count, len(rows)), above=0.5, unit="seeds")):
            outcome, note = "inconclusive", f"{note}; {outcome} on {majority.reason}"
    elif count < len(rows) or outcome == "inconclusive":
        outcome, note = "inconclusive", f"holds on {positive_count} of {len(rows)} seeds ({note})"
    first = next(iter(rows.values()))
    return first | {
        "case": SEED_ID.sub("", first["case"]),
        "measured": " | ".join(
            f"seed {seed}, {row['outcome']}: {row['measured'] or row['note']}"
            for seed, row in sorted(rows.items())
        ),
        "outcome": next((name for name in ("error", "failed") if counts[name]), outcome),
        "note": note,
        "results": " ".join(row["results"] for row in rows.values()),
    }
