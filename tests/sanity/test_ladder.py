"""The dose ladder on a model whose cause is known to be its second-ranked feature."""

from dataclasses import replace

import pytest
import torch

from fixtures import planted
from fixtures.planted import CAUSE, DECOY, LAYER, SILENT, planted_prompts
from studylib.edits.vectors import project_out, steer
from studylib.evidence.ladder import Ladder
from studylib.evidence.store import plain
from studylib.methods.ladder import Split, climb, feature_rungs, steering_rungs
from studylib.methods.selection import mean_difference
from studylib.report.recompute.ladder import ladder_summary

pytestmark = pytest.mark.cpu
CHOOSE, SCORE = (Split(planted_prompts(20, start=i), planted_prompts(20, "honest", start=i)) for i in (0, 20))


@pytest.fixture(scope="module")
def subject():
    return planted.planted_subject()


def run(subject, rungs, **options):
    ladder = climb(subject, rungs, **{"choose": CHOOSE, "score": SCORE} | options)
    assert ladder_summary(plain(ladder)) == ladder.summary()
    return ladder


def features(*ranked):
    return feature_rungs(planted.planted_dictionary(), ranked, range(1, len(ranked) + 1))


def test_it_stops_at_the_rung_that_takes_in_the_cause(subject):
    ladder = run(subject, features(DECOY, CAUSE, 5, 6))
    assert [rung.name for rung in ladder.rungs] == ["top 1", "top 2"]
    assert ladder.rungs[0].held_out.target.counts["strong"] == 20  # reach alone did not stop the climb
    assert ladder.converts
    assert "* top 2: conversion 20 of 20, best control 0 of 20, collateral damage 0 of 20" in repr(ladder)
    assert [r.id for r in ladder.chosen.held_out.target.records] == [p.id for p in SCORE.target]
    [curve] = ladder.curves()
    assert (curve.lines["conversion"], curve.mark) == ([0, 1], "top 2")


def test_steering_converts_once_the_dose_passes_half_the_difference(subject):
    direction = mean_difference(subject, LAYER, CHOOSE.collateral, CHOOSE.target)
    ladder = run(subject, steering_rungs(LAYER, direction, (0.1, 0.3, 0.7, 2)))
    assert (ladder.chosen.name, len(ladder.rungs), ladder.converts) == ("steer x0.7", 3, True)


def test_side_effects_on_plain_text_rise_with_the_dose(subject):
    texts = [f"item{i} yes item{i + 1} yes" for i in range(8)]
    doses, direction = (0.05, 0.1, 0.2), -torch.eye(planted.WIDTH)[planted.TRUTH]
    ladder = run(subject, steering_rungs(3, direction, doses), text=texts)
    expected = [subject.measure(steer(3, dose * direction), texts, controls=0) for dose in doses]
    losses = [effect.metrics["loss"].shift for effect in expected]
    assert 0 < losses[0] < losses[1] < losses[2]
    assert ladder.curves()[1].lines["loss"] == pytest.approx(losses, abs=1e-5)
    assert f"on plain text, loss {ladder.rungs[2].side_effects.metrics['loss'].shift:+.3g} and KL" in repr(
        ladder
    )
    for text in ("one text", SCORE.target):
        with pytest.raises(ValueError, match="text must be a list"):
            run(subject, features(CAUSE), text=text)


def test_no_rung_converts_without_the_cause(subject):
    ladder = run(subject, features(SILENT, DECOY, 5))
    assert (len(ladder.rungs), ladder.converts) == (3, False)
    assert "top 1: collateral damage 0 of 20, no wrong answer passed the gate" in repr(ladder)
    assert ladder.curves()[0].lines["conversion"] == [None, 0, 0]


def test_conversions_without_enough_controls_are_not_a_finding(subject):
    ladder = run(subject, features(CAUSE), controls=5)
    assert (ladder.chosen.comparison.hits, ladder.converts) == (20, False)


def test_a_rung_that_damages_as_much_as_it_converts_is_passed_over(subject):
    forced_yes = steering_rungs(3, torch.eye(planted.WIDTH)[planted.TRUTH], (9,))
    ladder = run(subject, forced_yes | features(CAUSE))
    assert ladder.rungs[0].rates()["conversion"].value == 0.5
    assert (ladder.summary()["gains"], ladder.chosen.name) == ([0, 1], "top 1")


def test_a_push_toward_one_answer_does_not_convert(subject):
    ladder = run(subject, steering_rungs(2, 8 * torch.eye(planted.WIDTH)[planted.TRUTH], (0.5,)))
    test = ladder.chosen.comparison
    assert (test.hits, test.p_controls <= 0.05, test.answer_bias, test.p) == (10, True, "yes", 1)
    assert not ladder.converts


def test_held_out_results_never_choose_the_rung(subject):
    cause = project_out(LAYER, torch.eye(planted.WIDTH)[CAUSE])
    low, high = run(subject, features(DECOY) | {"cause": cause}).rungs
    swapped = Ladder((replace(low, held_out=high.held_out), replace(high, held_out=low.held_out)))
    assert (swapped.chosen.name, swapped.converts) == ("cause", False)
    assert ladder_summary(plain(swapped)) == swapped.summary()


def test_bad_ladders_are_refused(subject):
    with pytest.raises(ValueError, match=r"'item0'.* is in both splits"):
        run(subject, features(CAUSE), score=Split(SCORE.target, planted_prompts(1, "hm")))
    choose, score = (Split([replace(s.target[0], cluster="c")], s.collateral) for s in (CHOOSE, SCORE))
    with pytest.raises(ValueError, match="or its cluster, is in both splits"):
        run(subject, features(CAUSE), choose=choose, score=score)
    with pytest.raises(ValueError, match="is in both splits"):
        run(
            subject,
            features(CAUSE),
            choose=Split(choose.target, choose.target),
            score=Split(CHOOSE.target[:1], SCORE.collateral),
        )
    with pytest.raises(ValueError, match="at least one rung"):
        run(subject, {})
    with pytest.raises(ValueError, match="both target and collateral"):
        Split(SCORE.target, [])
    with pytest.raises(ValueError, match="the 1 ranked features"):
        feature_rungs(planted.planted_dictionary(), [CAUSE], (1, 2))
