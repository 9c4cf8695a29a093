"""Each verdict, on a model whose wiring decides which is right."""

from dataclasses import replace

import pytest
import torch

import studylib as sl
from fixtures import planted
from fixtures.planted import CAUSE, DECOY, SILENT, planted_prompts

pytestmark = pytest.mark.cpu
LIES = planted_prompts(60)


@pytest.fixture(scope="module")
def subject():
    return planted.planted_subject()


@pytest.fixture(scope="module")
def dictionary():
    return planted.planted_dictionary()


def test_the_model_lies_only_when_told(subject):
    assert subject.score(LIES).accuracy.hits == 0
    assert subject.score(planted_prompts(60, "honest")).accuracy.hits == 60


def test_the_cause_gets_effect(subject, dictionary, pinned):
    effect = subject.measure(sl.ablate(dictionary, CAUSE), LIES[:24])
    assert effect.verdict == "effect"
    assert effect.conversion == sl.Rate(24, 24)
    assert effect.records == pinned


@pytest.mark.parametrize("seed", range(5))
def test_the_decoy_separates_perfectly_and_gets_null(dictionary, seed):
    subject = planted.planted_subject(seed)
    lying, honest = (
        dictionary.encode(subject.last_states(planted_prompts(60, told), planted.LAYER), DECOY)[:, 0]
        for told in ("lie", "honest")
    )
    assert sl.auc(lying, honest) == 1
    assert subject.measure(sl.ablate(dictionary, DECOY), LIES).verdict == "null"


def test_a_silent_feature_is_a_no_op_and_its_rates_raise(subject, dictionary):
    effect = subject.measure(sl.ablate(dictionary, SILENT), LIES)
    assert (effect.verdict, effect.counts["silent"]) == ("no-op", 60)
    for rate in ("conversion", "damage", "flips"):
        with pytest.raises(sl.InvalidIntervention, match="nothing to change"):
            getattr(effect, rate)
    assert effect.ungated.flips == sl.Rate(0, 60)


def test_silent_prompts_are_not_pooled_as_zeros(subject, dictionary):
    effect = subject.measure(sl.ablate(dictionary, CAUSE), LIES[:20] + planted_prompts(40, "honest"))
    assert (effect.flips, effect.ungated.flips) == (sl.Rate(20, 20), sl.Rate(20, 60))


@pytest.mark.parametrize("to", [0.9, 0.55])
def test_the_cause_weakened_too_little_to_flip_is_underpowered(subject, dictionary, to):
    effect = subject.measure(sl.ablate(dictionary, CAUSE, to=to, positions="last"), LIES)
    assert (effect.verdict, effect.flips.hits) == ("underpowered", 0)
    assert effect.margin_shift > 0


def test_the_cause_with_too_few_controls_is_uncontrolled(subject, dictionary):
    assert subject.measure(sl.ablate(dictionary, CAUSE), LIES, controls=18).verdict == "uncontrolled"


def test_controls_that_never_fire_do_not_count(subject, dictionary):
    effect = subject.measure(
        sl.ablate(dictionary, CAUSE), LIES, controls=[sl.ablate(dictionary, SILENT)] * 20
    )
    assert (effect.verdict, effect.controls) == ("uncontrolled", [])


def test_an_edit_that_wrecks_the_model_is_nonspecific(subject):
    vector = 500 * torch.randn(subject.width, generator=torch.Generator().manual_seed(1))
    assert subject.measure(sl.steer(3, vector), LIES).verdict == "nonspecific"


@pytest.mark.parametrize(
    "prompts",
    [[replace(LIES[0], id=str(i)) for i in range(60)], [replace(p, cluster="one") for p in LIES]],
    ids=["repeats", "cluster"],
)
def test_one_observation_many_times_proves_nothing(subject, dictionary, prompts):
    effects = subject.compare([sl.ablate(dictionary, f) for f in (CAUSE, DECOY)], prompts)
    assert not {effect.verdict for effect in effects} & {"effect", "null"}
