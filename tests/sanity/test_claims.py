"""Findings from intervals, the guards of `claim`, and the repetition over training seeds."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import fixtures.handmade
import studylib as sl
import studylib.report.page  # pytester would import it afresh for each run
from studylib.plugin.claims import evaluate_claim

pytestmark = pytest.mark.cpu
IMPORTS = """
import pytest
import studylib as sl
from types import SimpleNamespace
from fixtures.handmade import handmade_effect
from studylib.evidence.sweep import Recovery
def make_result(verdict): return SimpleNamespace(verdict=verdict, reason="its reason")
def judge_hits(hits, n=180): return sl.judge_rate(sl.Rate(hits, n), below=0.08)
"""


@pytest.fixture
def run_claims(pytester, monkeypatch):
    """Runs `source` as a test file, and returns the exit status and the rows of study.json."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.syspath_prepend(Path(fixtures.handmade.__file__).parents[1])

    def run_source(source, *args):
        pytester.makepyfile(test_it=IMPORTS + source)
        plugins = ["-p", "studylib.plugin", "-p", "no:unraisableexception", "--assert=plain"]
        result = pytester.runpytest_inprocess(*plugins, "--tb=line", "--study-dir=out", *args)
        return result.ret, json.loads((pytester.path / "out/study.json").read_text())["claims"]

    return run_source


@pytest.mark.parametrize(
    ("hits", "n", "outcome", "required_count"),
    [(0, 36, "supported", None), (0, 20, "inconclusive", 36), (30, 180, "contradicted", None)],
)
def test_a_rate_is_judged_by_its_bounds(hits, n, outcome, required_count):
    finding = sl.judge_rate(sl.Rate(hits, n), below=0.08)  # 0.92^36 < 0.05 < 0.92^35
    assert (finding.outcome, finding.required_count) == (outcome, required_count)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(0, 40), st.integers(1, 40), st.floats(0.02, 0.98))
def test_a_rate_agrees_with_the_binomial_test(hits, misses, threshold):
    finding = sl.judge_rate(sl.Rate(hits, hits + misses), above=threshold)
    for outcome, alternative in (("supported", "greater"), ("contradicted", "less")):
        p_value = stats.binomtest(hits, hits + misses, threshold, alternative).pvalue
        assert (finding.outcome == outcome) == (p_value < 0.05)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.integers(-20, 20), min_size=2, max_size=9, unique=True), st.integers(-10, 10))
def test_a_mean_agrees_with_the_t_test(values, threshold):
    finding = sl.judge_seeds(values, above=threshold)
    for outcome, alternative in (("supported", "greater"), ("contradicted", "less")):
        p_value = stats.ttest_1samp(values, threshold, alternative=alternative).pvalue
        assert (finding.outcome == outcome) == (p_value < 0.05)


def test_one_seed_or_one_cluster_decides_nothing():
    assert sl.judge_seeds([9.0], above=0).outcome == "inconclusive"
    assert sl.judge_mean([9.0, 9.1, 9.2], above=0).outcome == "supported"
    assert sl.judge_mean([9.0, 9.1, 9.2], above=0, clusters="aaa").outcome == "inconclusive"


def test_booleans_are_judged_as_a_rate():
    assert sl.judge_mean([False] * 20, below=0.08) == sl.judge_rate(sl.Rate(0, 20), below=0.08)
    assert sl.judge_mean([False] * 40, below=0.08, clusters="ab" * 20).outcome == "inconclusive"


@pytest.mark.parametrize("limits", [{"below": 5}, {"above": 40, "below": 60}])
def test_a_percentage_is_no_threshold_of_a_rate(limits):
    with pytest.raises(ValueError, match="between 0 and 1"):
        sl.judge_rate(sl.Rate(1, 2), **limits)


def test_findings_combine():
    within, outside, undecided = (sl.judge_rate(sl.Rate(k, 100), above=0.3, below=0.7) for k in (50, 90, 68))
    assert sl.judge_all(within, undecided) == sl.judge_any(outside, undecided) == undecided
    assert sl.judge_all(within, undecided, outside) == outside
    assert sl.judge_any(within, undecided, outside) == within
    assert [bool(finding) for finding in (within, outside, undecided)] == [True, False, False]


@pytest.mark.parametrize("limits", [{}, {"above": 0.5, "below": 0.5}, {"below": float("nan")}])
def test_a_finding_needs_a_threshold(limits):
    with pytest.raises(ValueError, match="above < below"):
        sl.judge_rate(sl.Rate(1, 2), **limits)


NO_OP = "handmade_effect(silent=1)"
STRICT_XFAIL = "xfail(strict=True)"


@pytest.mark.parametrize(
    ("marker", "arguments", "ending", "outcome", "exit_status"),
    [
        ("paper_model", "", "claim.decide(judge_hits(0))", "replicated", 0),
        ("paper_model", "", "claim.decide(judge_hits(0, 20))", "inconclusive", 0),
        ("paper_model", "", "claim.decide(judge_hits(90))", "not replicated", 1),
        ("gpu", "", "claim.decide(judge_hits(90))", "not replicated", 1),
        ("substitute_model", "", "claim.decide(judge_hits(0))", "supported", 0),
        ("substitute_model", "", "claim.decide(judge_hits(90))", "does not carry over", 0),
        ("substitute_model", "", "claim.decide(judge_hits(0)); assert False", "failed", 1),
        ("small", "", "claim.decide(judge_hits(90))", "contradicted", 1),
        ("small", "", "pass", "holds", 0),
        (STRICT_XFAIL, "", "claim.decide(judge_hits(90))", "contradicted", 0),
        ("xfail(False, reason='')", "", "claim.decide(judge_hits(90))", "contradicted", 1),
        ("paper_model", "kind='D'", "pass", "by design", 0),
        ("paper_model", f"measured={NO_OP}", "pass", "failed", 1),
        ("substitute_model", f"evidence={{'a': [{NO_OP}]}}", "claim.decide(judge_hits(0))", "failed", 1),
        (STRICT_XFAIL, f"measured={NO_OP}", "assert False", "failed", 1),
        ("paper_model", f"measured={NO_OP}, expects='no-op'", "pass", "replicated", 0),
        ("paper_model", "measured=make_result('underpowered')", "pass", "inconclusive", 0),
        ("small", "measured=[make_result('uncontrolled')]", "claim.decide(judge_hits(0))", "inconclusive", 0),
        ("small", "measured=make_result('underpowered'), expects='underpowered'", "pass", "supported", 0),
        ("small", "measured=make_result('compensated'), expects='null'", "pass", "contradicted", 1),
        ("paper_model", f"measured=Recovery(({NO_OP},))", "pass", "failed", 1),
        (
            "paper_model",
            "measured=Recovery((handmade_effect(silent=1.0), handmade_effect()))",
            "pass",
            "replicated",
            0,
        ),
        ("paper_model", f"measured={NO_OP}.records", "pass", "failed", 1),
        ("paper_model", "measured=handmade_effect(silent=0.5).records", "pass", "replicated", 0),
        ("paper_model", f"measured={NO_OP}.verdict", "pass", "failed", 1),
        ("paper_model", f"measured={{1: {NO_OP}}}.values()", "pass", "failed", 1),
        (STRICT_XFAIL, "", f"assert {NO_OP}.conversion.hits", "failed", 1),
        ("small", "", "claim.decide(judge_hits(90)); claim.decide(judge_hits(0))", "contradicted", 1),
    ],
)
def test_outcome_and_exit_status(run_claims, marker, arguments, ending, outcome, exit_status):
    source = f"@pytest.mark.{marker}\ndef test_it(claim): claim('row', published=1, {arguments}); {ending}"
    status, [row] = run_claims(source)
    assert (row["outcome"], status) == (outcome, exit_status)
    assert ("The edit was a no-op" in row["note"]) == (NO_OP in arguments and outcome == "failed")


def test_a_skip_keeps_the_finding_of_an_earlier_claim(run_claims):
    source = (
        "def test_it(claim): claim('a'); claim.decide(judge_hits(90)); claim('b'); claim.not_testable('c')"
    )
    status, rows = run_claims(source)
    assert (status, [row["outcome"] for row in rows]) == (1, ["contradicted", "not testable"])


def test_a_dataclass_that_contains_results_is_stored_once(run_claims, pytester):
    source = """
from studylib.evidence.ladder import Trial
@pytest.mark.parametrize("seed", [0, 1])
def test_it(claim, study, seed):
    study.keep("kept", lambda: {"records": 1, 0: Trial(handmade_effect(), handmade_effect())})
    claim("row", measured=Trial(handmade_effect(seed=seed), handmade_effect()))
"""
    assert run_claims(source)[0] == 0
    assert {path.stem for path in (pytester.path / "out/records").iterdir()} == {"kept", "test_it[1]"}
    assert subprocess.run([sys.executable, "-I", "-S", "out/recompute.py"]).returncode == 0


def test_training_seeds_give_one_row_with_a_count(run_claims):
    source = """
@pytest.mark.substitute_model
@pytest.mark.parametrize("good_seeds", [5, 3, 0])
def test_it(claim, training_seed, good_seeds):
    claim("row", published=1, measured=training_seed)
    claim.decide(judge_hits(0 if (training_seed or 0) < good_seeds else 90))
"""
    status, rows = run_claims(source, "--training-seeds=0,1,2,3,4")
    assert status == 0
    assert {row["case"]: (row["outcome"], row["note"][:21]) for row in rows} == {
        "5": ("supported", "holds on 5 of 5 seeds"),
        "3": ("inconclusive", "holds on 3 of 5 seeds"),
        "0": ("does not carry over", "holds on 0 of 5 seeds"),
    }
    assert [row["measured"] for row in run_claims(source)[1]] == [""] * 3


def test_training_seeds_keep_every_claim_and_result(run_claims):
    source = """
def test_it(claim, training_seed):
    claim("row", measured=handmade_effect(seed=training_seed))
    claim("row", measured=training_seed)
"""
    _, rows = run_claims(source, "--training-seeds=0,1")
    assert [len(set(row["results"])) for row in rows] == [2, 0]


def test_evaluate_claim_runs_a_test_on_constructed_results():
    def check_bound(rate, claim):
        claim("row", published=0.08, measured=rate)
        claim.decide(sl.judge_rate(rate, below=0.08))

    outcomes = [evaluate_claim(check_bound, rate=sl.Rate(hits, 36))["outcome"] for hits in (0, 2, 20)]
    assert outcomes == ["replicated", "inconclusive", "not replicated"]
