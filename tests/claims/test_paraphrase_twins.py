"""Each claim test of the probe study, on the published values and on constructed results that refute it."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import studylib as sl
from fixtures.paraphrase.tiers import GPU
from studylib.evidence.seeds import Seeds, cliffs_delta, compute_dominance
from studylib.methods.transplant import transplant
from studylib.plugin.claims import evaluate_claim
from studylib.probe.model import Shape
from studylib.prompts.wordings import ask
from tests.claims import test_paraphrase as claims
from tests.claims.test_paraphrase_arithmetic import BY_SEED
from tests.sanity import probe_oracle

pytestmark = pytest.mark.cpu
# Net recovery by seed and layer, from the authors' published results.
INJECTED = [[1, 1, 0.97, 0.98, 0.98, 0.68], [0.98, 1, 0.98, 1, 1, 0.62], [1, 1, 1, 1, 1, 0.65]]
NATURAL = [
    [0.82, 0.97, 0.98, 0.98, 1, 0.62],
    [0.67, 0.98, 0.98, 1, 1, 0.58],
    [0.83, 0.97, 0.98, 0.98, 1, 0.47],
]


def vary(*values, seed_count=8):
    """By seed, within 4% of each value: for figures that are published only as a mean."""
    return np.outer(np.linspace(0.96, 1.04, seed_count), values).squeeze().tolist()


def by_regime(*values):
    return dict(zip(BY_SEED, map(vary, values), strict=True))


def build_seeds(**statistics):
    def build_run(regime, seed):
        values = {name: table[regime][seed] for name, table in statistics.items()}
        return SimpleNamespace(value=values.get, accuracy=sl.Rate(round(2000 * values["accuracy"]), 2000))

    flips = statistics["flips"]
    return Seeds(
        {regime: [build_run(regime, seed) for seed in range(len(flips[regime]))] for regime in flips}
    )


def build_study(
    *,
    withheld=(0.266, 0.659),
    injected=INJECTED,
    natural=NATURAL,
    control=0.0,
    recovery=None,
    noise=0,
    **changes,
):
    """A `Paraphrase` with the published results, apart from the arguments."""
    statistics = {
        "flips": BY_SEED,
        "pair_flips": BY_SEED,
        "spread_ratio": by_regime(0.023, 0.498, 1.362),
        "accuracy": by_regime(0.753, 0.668, 0.581),
    }
    halves = dict(zip(("half", "canonical"), map(vary, withheld), strict=True))

    def get_recoveries(regime, arm):
        return {
            seed: recovery
            or SimpleNamespace(net=net, random=[control] * 6, disturbed=[control] * 6, effects=())
            for seed, net in enumerate({"adversarial": injected, "augmented": natural}[regime])
        }

    return SimpleNamespace(
        tier=GPU,
        experiment=SimpleNamespace(label_noise=noise),
        get_regimes=lambda: build_seeds(**statistics | changes),
        get_withheld=lambda canonical: build_seeds(flips=halves, accuracy=dict.fromkeys(halves, vary(0.7))),
        get_recoveries=get_recoveries,
    )


def get_outcome(name, study, model="paper", **parameters):
    return evaluate_claim(getattr(claims, f"test_{name}"), model=model, paraphrase=study, **parameters)[
        "outcome"
    ]


LATE = vary(0, 0, 0.8, 0.95, 0.95, 0.95)
OVERLAPPING = by_regime(0.5, 0.5, 0.9)
# A test's name, its parameters, and results that refute it.
REGIME_TWINS = [
    ("the_regimes_are_ordered_by_flip_rate", {}, {"flips": by_regime(0.01, 0.8, 0.4)}),
    ("the_regimes_are_ordered_by_spread_ratio", {}, {"spread_ratio": by_regime(0.04, 0.6, 0.3)}),
    ("coverage_cuts_flips_by_a_large_factor", {}, {"flips": by_regime(0.2, 0.6, 0.9)}),
    ("coverage_helps_on_withheld_wording", {"canonical": True}, {"withheld": (0.7, 0.6)}),
    ("coverage_helps_on_withheld_wording", {"canonical": False}, {"withheld": (0.7, 0.6)}),
    ("cliffs_delta_is_maximal", {"statistic": "flips"}, {"flips": OVERLAPPING}),
    ("cliffs_delta_is_maximal", {"statistic": "spread_ratio"}, {"spread_ratio": OVERLAPPING}),
]
TRANSPLANT_TWINS = [
    ("a_transplant_restores_injected_flips_early", {}, {"injected": LATE}),
    ("a_random_direction_leaves_the_answer", {}, {"control": 0.3}),
    ("a_cluster_that_does_not_flip_keeps_its_answer", {}, {"control": 0.3}),
    ("natural_flips_behave_like_injected_ones", {}, {"natural": LATE}),
    ("natural_flips_behave_like_injected_ones", {}, {"natural": vary(0.95, 0.95, 0.95, 0.2, 0.2, 0.2)}),
    ("one_fitted_direction_restores_flips_early", {"kind": "injected"}, {"injected": LATE}),
    ("one_fitted_direction_restores_flips_early", {"kind": "natural"}, {"natural": LATE}),
]
TWINS = [
    *REGIME_TWINS,
    *TRANSPLANT_TWINS,
    ("the_probe_grounds_only_weakly", {}, {"accuracy": by_regime(0.95, 0.8, 0.9)}),
]


def for_twins(twins):
    return pytest.mark.parametrize(("name", "parameters", "refuting"), twins, ids=[twin[0] for twin in twins])


def is_unpublished(parameters):
    return "kind" in parameters or parameters.get("canonical") is False


def test_every_paraphrase_finding_has_twins():
    deciding = {
        name.removeprefix("test_")
        for name, test in vars(claims).items()
        if name.startswith("test_") and "decide" in test.__code__.co_names
    }
    assert deciding == {name for name, _, _ in TWINS}


@for_twins(TWINS)
def test_the_published_values_pass(name, parameters, refuting):
    """The paper has no fitted arm, so its full swap's recoveries stand in for that."""
    expected = "supported" if is_unpublished(parameters) else "replicated"
    assert get_outcome(name, build_study(), **parameters) == expected


@for_twins(TWINS)
def test_refuting_results_fail(name, parameters, refuting):
    outcomes = [get_outcome(name, build_study(**refuting), m, **parameters) for m in ("paper", "substitute")]
    assert outcomes == (
        ["contradicted"] * 2 if is_unpublished(parameters) else ["not replicated", "does not carry over"]
    )


@for_twins(TWINS)
def test_probes_at_chance_are_not_testable(name, parameters, refuting):
    assert get_outcome(name, build_study(accuracy=by_regime(0.5, 0.5, 0.5)), **parameters) == "not testable"


@for_twins([twin for twin in TWINS if "withheld" not in twin[2]])
def test_one_seed_is_inconclusive(name, parameters, refuting):
    flips = {regime: rates[:1] for regime, rates in BY_SEED.items()}
    study = build_study(flips=flips, injected=INJECTED[:1], natural=NATURAL[:1])
    assert get_outcome(name, study, **parameters) == "inconclusive"


@for_twins(TRANSPLANT_TWINS)
def test_too_few_pairs_are_inconclusive(name, parameters, refuting):
    assert get_outcome(name, build_study(injected=[], natural=[]), **parameters) == "inconclusive"


def test_ordered_means_within_the_seed_noise_are_inconclusive():
    flips = BY_SEED | {"adversarial": [rate + 0.01 for rate in reversed(BY_SEED["canonical"])]}
    row = evaluate_claim(
        claims.test_the_regimes_are_ordered_by_flip_rate, paraphrase=build_study(flips=flips)
    )
    assert row["outcome"] == "inconclusive"
    assert "seeds would decide it" in row["note"]


def test_natural_flips_come_from_the_augmented_probes():
    study = build_study(flips=by_regime(0, 0.6, 0.9))
    assert get_outcome("natural_flips_behave_like_injected_ones", study) == "not testable"


def test_an_accuracy_that_the_label_noise_sets_is_no_finding():
    assert get_outcome("the_probe_grounds_only_weakly", build_study(noise=0.2)) == "by design"


@pytest.mark.parametrize(("is_shared", "expected"), [(True, "by design"), (False, "failed")])
def test_identical_features_are_a_property_of_the_design(is_shared, expected):
    _, processor, features = probe_oracle.random_probe(Shape(1, 8, 1, 1, 8), grid=1, width=4, images=2)
    prompts = [prompt for image in features for prompt in ask("effusion", True, cluster="a", image=image)]
    if not is_shared:
        prompts[1] = replace(prompts[1], image=torch.zeros(2, 4))
    study = SimpleNamespace(experiment=SimpleNamespace(processor=processor, prompts=prompts))
    assert get_outcome("the_features_are_identical_across_a_cluster", study) == expected


@for_twins(REGIME_TWINS)
def test_identical_training_supports_no_finding_about_the_regimes(name, parameters, refuting):
    equal = by_regime(0.7, 0.7, 0.7)
    study = build_study(flips=equal, spread_ratio=equal, withheld=(0.7, 0.7))
    assert get_outcome(name, study, **parameters) in ("not replicated", "contradicted")


@pytest.fixture(scope="module")
def no_op_recovery():
    """A real transplant in which each target is its own donor."""
    model, processor, features = probe_oracle.random_probe(Shape(6, 8, 1, 1, 8), grid=1, width=4, images=12)
    prompts = [ask("effusion", i % 2, cluster=str(i), image=image)[0] for i, image in enumerate(features)]
    return transplant(sl.Subject(model, processor), [(prompt, prompt) for prompt in prompts])


@for_twins(TRANSPLANT_TWINS)
def test_a_no_op_transplant_fails_every_finding_about_it(name, parameters, refuting, no_op_recovery):
    assert get_outcome(name, build_study(recovery=no_op_recovery), **parameters) == "failed"


@pytest.mark.parametrize("seed", range(5))
def test_dominance_averages_to_cliffs_delta(seed):
    first, second = np.random.default_rng(seed).integers(6, size=(2, 7)).tolist()
    assert np.mean(compute_dominance(first, second)) == pytest.approx(cliffs_delta(first, second).value)
