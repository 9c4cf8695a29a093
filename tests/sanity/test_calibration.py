"""A few trials of each planted scenario. `python -m fixtures.calibration` runs them all."""

from collections import Counter

import pytest

import studylib as sl
from fixtures import metric_calibration
from fixtures.calibration import FLIP_RATE, MARGINS, SCENARIOS, Tally, run_trial

pytestmark = pytest.mark.thorough
LEVEL = 0.001  # for each of about 100 error rates, so that chance alone rarely fails one


@pytest.mark.parametrize("name", [name for name in SCENARIOS if SCENARIOS[name].truth != "limit"])
def test_verdicts_and_bounds_are_calibrated(name):
    assert list(Tally.of(name, range(15)).find_faults(LEVEL)) == []


def test_the_planted_cause_moves_margins_by_what_was_planted():
    shifts = [r.edited_margin - r.clean_margin for r in run_trial("cause, even push", 0).records]
    assert shifts == pytest.approx([MARGINS.ppf(FLIP_RATE)] * 180, abs=1e-3)


def test_only_the_margins_keep_a_weak_cause_from_null():
    """Without that test it is called null, so the scenario is a hard one and its check can fail."""
    lax = Tally.of("80% of the way", range(3), sl.Gate(null_margin_share=1, null_loss_shift=10))
    assert list(lax.find_faults()) == ["called null in 3 of 3 trials"]


def test_a_lax_gate_shows_as_false_effects():
    fault, *_ = Tally.of("random direction", range(20), sl.Gate(alpha=0.9)).find_faults(LEVEL)
    assert fault.startswith("false effect")


def test_a_missed_cause_and_a_narrow_bound_are_faults():
    tally = Tally("cause, even push", Counter(effect=449, nonspecific=51), Counter(lower=33, upper=34))
    assert list(tally.find_faults()) == [
        "the upper bound missed in 34 of 500 trials, significantly more than 5%",
        "found in 449 of 500 trials, less than 90%",
    ]


@pytest.mark.parametrize("name", metric_calibration.SCENARIOS)
def test_metrics_are_calibrated(name):
    assert metric_calibration.find_faults(metric_calibration.count_errors(name, range(12)), 12, LEVEL) == []


@pytest.mark.parametrize(
    ("gate", "error"),
    [
        (sl.Gate(alpha=0.9), "false effect"),
        (
            sl.Gate(null_margin_share=0.2, null_loss_shift=0.5, null_kl=0.5, null_top1_shift=0.9),
            "null at 2x bound",
        ),
    ],
)
def test_a_lax_gate_shows_as_faults_of_the_metrics(gate, error):
    counts = metric_calibration.count_errors("normal, 32 prompts", range(40), gate)
    faults = " ".join(metric_calibration.find_faults(counts, 40, LEVEL))
    assert [name for name in ("margin", "loss", "kl", "top1") if f"{name}: {error}" not in faults] == []


def test_cluster_means_do_not_hide_the_tail_of_kl():
    """This sample's mean KL is an eighth of the true one, and every cluster mean is under the bound."""
    counts = metric_calibration.count_errors("lognormal, 30 clusters of 6", range(1219, 1220))
    assert counts["kl", "null at 2x bound"] == 0
