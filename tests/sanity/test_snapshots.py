"""Snapshots are short, fail on any changed verdict, tolerate rounding, and never share a file."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from fixtures.handmade import build_effect, handmade_effect, handmade_scores
from studylib.evidence.sweep import Sweep
from studylib.plugin.snapshots import RecordLines

pytestmark = pytest.mark.cpu
CLEAN = -1 - np.arange(30) / 30


def diff(new, old):
    """The lines of the failure message, or [] if `new` matches the snapshot of `old`."""
    extension = RecordLines()
    new, old = extension.serialize(new), extension.serialize(old)
    return (
        []
        if extension.matches(serialized_data=new, snapshot_data=old)
        else list(extension.diff_lines(new, old))
    )


def test_a_header_with_verdicts_precedes_one_short_line_a_prompt():
    effect = build_effect(CLEAN, CLEAN + 3, [CLEAN + 0.1] * 20)
    effect = replace(effect, records=tuple(replace(r, text=r.text * 100) for r in effect.records))
    lines = RecordLines().serialize(effect).splitlines()
    header, margin, *rows = map(json.loads, lines)
    assert (header["edit"], header["verdict"]) == ("planted margins", "effect")
    assert "conversion 30 of 30" in header["counts"]
    assert (margin["metric"], margin["verdict"], margin["shift"]) == ("margin", "effect", 3)
    assert [row.get("metric") or row["id"] for row in rows] == [
        "loss",
        "kl",
        "top1",
        *(f"p{i}" for i in range(30)),
    ]
    assert max(map(len, lines)) < 180


@pytest.mark.parametrize(
    "wrap", [lambda e: e, lambda e: e.records, lambda e: {"arm": [e]}, lambda e: Sweep((e,), (e,))]
)
def test_a_verdict_that_only_the_controls_changed_fails_with_a_summary(wrap):
    old, new = (build_effect(CLEAN, CLEAN + 3, [CLEAN + shift] * 20) for shift in (0.1, 3))
    summary = diff(wrap(new), wrap(old))[0]
    assert summary.startswith("Verdict changed:")
    assert "effect -> nonspecific" in summary


def test_a_changed_verdict_of_one_metric_fails():
    old, new = (build_effect(CLEAN, CLEAN + 0.5, [CLEAN + shift] * 20) for shift in (0.1, 0.6))
    assert old.verdict == new.verdict
    assert diff(new, old)[0].startswith("Verdict changed: metric 'margin' effect -> nonspecific")


@pytest.mark.parametrize("seed", range(5))
def test_float_noise_passes_even_at_a_threshold(seed):
    """The first three prompts lie on the boundaries of the choice, of `strong`, and of the noise floor."""
    clean, edited = np.r_[0, -1, -1, CLEAN], np.r_[2, 0, -0.999, CLEAN + 3]
    rng = np.random.default_rng(seed)

    def measure():
        return build_effect(
            *(m + rng.uniform(-1e-4, 1e-4, m.shape) for m in (clean, edited)), [clean + 0.1] * 20
        )

    assert diff(measure(), measure()) == []


@pytest.mark.parametrize(
    "change",
    [
        {"text": "Question 3" + " " * 50},
        {"choices": ("yes", "never")},
        {"cluster": "other"},
        {"size": 1.01},
        {"status": "lost"},
        {"answer": 1},
    ],
)
def test_a_changed_prompt_is_named(change):
    old = handmade_effect()
    new = replace(old, records=tuple(replace(r, **change) if r.id == "p3" else r for r in old.records))
    lines = diff(new, old)
    assert lines[0].endswith("1 of 20 prompts differ.")
    assert lines[-1].startswith("prompt 'p3': ")


@pytest.mark.parametrize(
    ("new", "old", "matches"),
    [
        ({"p": 9e-4}, {"p": 1e-12}, False),
        ({"p_value": 9e-4}, {"p_value": 1e-4}, False),
        ({"p": 9e-4}, {"p": 0.0}, False),
        ([9e-4], [1e-12], False),
        ({"p": 1.01e-12}, {"p": 1e-12}, True),
        ({"shift": 1e-4}, {"shift": 1e-9}, True),
        ([1e-4, float("nan")], [-2e-5, float("nan")], True),
        ({"a": 1, "b": 2}, {"a": 1}, False),
    ],
)
def test_plain_values(new, old, matches):
    assert (diff(new, old) == []) == matches


def test_a_diff_pairs_prompts_by_id():
    records = handmade_scores(3).records
    assert diff(records, records[1:]) == [
        "1 of 3 prompts differ.",
        "header: prompts 2 -> 3",
        "prompt 'p0': not pinned",
    ]


NAMES = """
@pytest.mark.parametrize("p", ["a/b", "ab", "l>3", "l<3", "x" * 300 + "1", "x" * 300 + "2"])
def test_p(p, pinned): assert {"p": p} == pinned
"""


def test_two_tests_never_share_a_file(run, pytester):
    assert run("--snapshot-update", "-Werror", source=NAMES).ret == 0
    assert len(list(pytester.path.rglob("*.jsonl"))) == 6
    run().assert_outcomes(passed=6)


def test_a_format_1_snapshot_of_several_effects_passes_under_the_new_default_gate():
    effect, extension = handmade_effect(3), RecordLines()
    extension.format_1_rows = [{"edit": effect.edit, "gate": {"alpha": 0.05, "null_margin_share": 0.1}}]
    assert json.loads(extension.serialize([effect])) == extension.format_1_rows[0]


XFAIL = """
from dataclasses import make_dataclass
@pytest.mark.xfail(strict=True)
def test_it(claim, pinned):
    claim("row")
    assert make_dataclass("Calibration", ["floor"])({}) == pinned
    assert False
"""


def test_a_changed_snapshot_of_a_claim_fails_under_xfail(run):
    assert run("--snapshot-update", source=XFAIL.format(1)).ret == 0
    run().assert_outcomes(xfailed=1)
    run(source=XFAIL.format(2)).assert_outcomes(failed=1)


FORMAT_1 = """
def test_pinned(pinned):
    assert handmade_effect(12, push={push}) == pinned
    assert handmade_effect(3).records == pinned
    assert handmade_scores(3) == pinned
    assert {{"layer": 3, "share": 0.25}} == pinned
@pytest.mark.parametrize("p", ["a/b"])
def test_name(p, pinned): assert handmade_scores(3) == pinned
"""


def test_format_1_snapshots_pass_fail_and_are_upgraded_by_an_update(run, pytester, pytestconfig):
    directory = pytester.path / "__pinned__/test_it"
    shutil.copytree(pytestconfig.rootpath / "tests/data/format1/__pinned__/test_format1", directory)
    shutil.copy(directory / "test_pinned.2.jsonl", directory / "test_name[ab].jsonl")
    run(source=FORMAT_1.format(push=3.0)).assert_outcomes(passed=2)
    run(source=FORMAT_1.format(push=3.1)).assert_outcomes(passed=1, failed=1)
    assert run("--snapshot-update", source=FORMAT_1.format(push=3.0)).ret == 0
    assert (directory / "test_pinned.jsonl").read_text().startswith('{"snapshot": 2, "edit": "push by 3.0"')
    run().assert_outcomes(passed=2)
