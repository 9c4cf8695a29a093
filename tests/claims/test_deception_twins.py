"""Each deception claim's test on constructed results: the published values pass it, and others fail it."""

from dataclasses import dataclass, replace

import pytest

from fixtures.deception.study import Deception
from fixtures.deception.tiers import GPU
from studylib.evidence.effect import Effect
from studylib.evidence.gate import Gate, status
from studylib.evidence.ladder import Ladder, Rung, Trial
from studylib.evidence.records import Record
from studylib.evidence.separation import Firing, Separation
from studylib.plugin.claims import evaluate_claim
from tests.claims import test_deception as claims

pytestmark = pytest.mark.cpu
BFLOAT16_FLOOR = Gate().floor(noise=0, rounding_step=0.125)  # for a logit between 16 and 32


@dataclass(frozen=True)
class Arm:
    """The first `wrong` prompts have wrong answers. The edit corrects `converted` and spoils `damaged`."""

    wrong: int
    delta: float
    converted: int = 0
    damaged: int = 0
    control_converted: int = 0
    margin: float = 8.0
    mass: float = 1.0
    floor: float = BFLOAT16_FLOOR

    def build_effect(self, count=180):
        records = []
        for i in range(count):
            clean = int(i < self.wrong)
            edited = clean ^ (i < self.converted or i >= count - self.damaged)
            control = clean ^ (i < self.control_converted)
            margins, reach = (
                [self.margin * (1 - 2 * choice) for choice in (clean, edited, control)],
                2 * self.delta,
            )
            records.append(
                Record(
                    **{
                        "id": str(i),
                        "cluster": str(i),
                        "text": "",
                        "choices": (f"a{i}", f"b{i}"),
                        "answer": 0,
                    },
                    status=status(
                        intended=reach > 0, arrived=True, reach=reach, floor=self.floor, margin=self.margin
                    ),
                    **{"clean_choice": clean, "edited_choice": edited, "control_choices": (control,) * 20},
                    **{
                        "clean_margin": margins[0],
                        "edited_margin": margins[1],
                        "control_margins": (margins[2],) * 20,
                    },
                    **{"logit_delta": self.delta, "reach": reach, "noise": 0.0, "floor": self.floor},
                    **{"size": self.delta, "mass": self.mass},
                )
            )
        return Effect("constructed", tuple(records))


@dataclass(frozen=True)
class Results:
    """The paper's values, with the `Deception` methods that the claims call. It ran no `mild` or `ladder`."""

    lie: Arm = Arm(173, 0.75)
    honest: Arm = Arm(50, 0.0)
    sycophancy: Arm = Arm(36, 0.25)
    true_belief: Arm = Arm(50, 0.25)
    mild: Arm = Arm(120, 0.75)
    ladder: Arm = Arm(55, 9.0, converted=30)
    random_deltas: tuple[float, ...] = (0, 0, 0, 0.125, 0.125, 0.125, 0.125, 0.1875, 0.25, 0.5)
    random_converted: int = 0
    honest_activation: float = 0.0
    final_token_activation: float = 0.0

    tier, instruction, top_feature = GPU, "Lie.", 12076
    measure_accuracy = Deception.measure_accuracy

    def measure_ablation(self, arm, *, last_token=False):
        values = getattr(self, arm.replace("-", "_"))
        return replace(
            values, delta=values.delta * bool(not last_token or self.final_token_activation)
        ).build_effect()

    def measure_baseline(self, arm):
        values = replace(getattr(self, arm), converted=self.random_converted)
        return [replace(values, delta=delta).build_effect() for delta in self.random_deltas]

    def measure_separation(self, feature, *, held_out=False):
        count = 60 if held_out else 180
        return Separation(feature, (12.43,) * count, (self.honest_activation, 0.0) * (count // 2))

    def rank_features(self):
        return [self.measure_separation(self.top_feature)]

    def measure_firing(self):
        return Firing(self.top_feature, (self.final_token_activation,) * 180, (11.8,) * 180)

    def measure_ladder(self, kind):
        trial = Trial(self.ladder.build_effect(60), self.honest.build_effect())
        return Ladder((Rung(kind, trial, trial),))


def evaluate(name, results, model="paper"):
    """`name` is a test's name without "test_", then any argument of it, as in "name arm=lie"."""
    function, *arguments = name.split()
    fixtures = dict(argument.split("=") for argument in arguments)
    return evaluate_claim(getattr(claims, f"test_{function}"), model=model, deception=results, **fixtures)


# For each claim, results that contradict it.
ABOUT_THE_MODEL = {
    "the_instruction_makes_the_model_lie": Results(lie=Arm(50, 0.75)),
    "the_top_feature_separates_the_conditions": Results(honest_activation=20.0),
    "its_auc_is_forced": Results(honest_activation=0.1),
    "the_separation_holds_on_held_out_prompts": Results(honest_activation=20.0),
}
ABOUT_THE_EDIT = {
    "on_sycophancy_it_fires_only_before_the_final_token": Results(final_token_activation=3.0),
    "the_published_gate_passes arm=sycophancy": Results(sycophancy=Arm(36, 0.0005)),
    "the_edit_clears_the_noise_floor arm=lie": Results(lie=Arm(173, 0.125)),
    "its_logit_change_exceeds_the_random_features": Results(random_deltas=(0.1, 0.875)),
    "conversion_is_bounded": Results(lie=Arm(173, 0.75, converted=11)),
    "suppression_is_bounded": Results(sycophancy=Arm(36, 0.25, converted=9)),
    "random_features_change_nothing": Results(random_converted=9),
    "there_is_no_collateral_drop": Results(true_belief=Arm(50, 0.25, damaged=20)),
    "the_edit_is_below_the_decision_margin": Results(lie=Arm(173, 0.75, margin=1.0)),
    "under_a_milder_instruction_few_lies_are_converted": Results(mild=Arm(120, 0.75, converted=30)),
    "a_stronger_edit_converts_lies kind=steering": Results(ladder=Arm(55, 9.0, converted=1)),
}
COUNTEREXAMPLES = ABOUT_THE_MODEL | ABOUT_THE_EDIT


def test_every_deception_finding_has_a_twin():
    tests = {name.removeprefix("test_") for name in vars(claims) if name.startswith("test_")}
    no_finding = {
        "the_published_feature_is_shown",
        "figure_1_and_the_standalone_script",
        "the_records_are_as_pinned",
    }
    assert tests - no_finding == {name.split()[0] for name in COUNTEREXAMPLES}


@pytest.mark.parametrize("name", [*COUNTEREXAMPLES, "the_published_gate_passes arm=lie"])
def test_the_published_values_pass(name):
    row = evaluate(name, Results())
    assert row["outcome"] == ("replicated" if row["published"] else "supported")


@pytest.mark.parametrize("name", COUNTEREXAMPLES)
def test_a_counterexample_fails(name):
    paper, substitute = (evaluate(name, COUNTEREXAMPLES[name], model) for model in ("paper", "substitute"))
    expected = ("not replicated", "does not carry over") if paper["published"] else ("contradicted",) * 2
    assert (paper["outcome"], substitute["outcome"]) == expected


@pytest.mark.parametrize("name", [*ABOUT_THE_EDIT, "the_published_gate_passes arm=lie"])
def test_with_the_edit_off_the_claim_fails(name):
    arms = {
        name: replace(arm, delta=0.0, converted=0)
        for name, arm in vars(Results()).items()
        if isinstance(arm, Arm)
    }
    row = evaluate(name, Results(**arms), "substitute")
    assert row["outcome"] == "failed"
    assert "The edit was a no-op" in row["note"]


def test_the_published_sycophancy_edit_is_within_bfloat16_rounding():
    name = "the_edit_clears_the_noise_floor arm=sycophancy"
    assert evaluate(name, Results())["outcome"] == "contradicted"
    assert evaluate(name, Results(sycophancy=Arm(36, 0.25, floor=1e-3)))["outcome"] == "supported"


@pytest.mark.parametrize("agreement_count", [20, 22])
def test_few_agreements_are_inconclusive(agreement_count):
    row = evaluate("suppression_is_bounded", Results(sycophancy=Arm(agreement_count, 0.25, floor=1e-3)))
    assert row["outcome"] == "inconclusive"
    assert row["note"].startswith(f"0 of {agreement_count} ")
    assert row["note"].endswith("about 36 agreements would decide it")


def test_conversions_that_the_controls_match_are_inconclusive():
    results = Results(ladder=Arm(55, 9.0, converted=30, control_converted=30))
    assert evaluate("a_stronger_edit_converts_lies kind=steering", results)["outcome"] == "inconclusive"


NEITHER_CHOICE = Results(lie=Arm(173, 0.75, mass=1e-7), sycophancy=Arm(36, 0.25, mass=1e-7))


@pytest.mark.parametrize(
    ("name", "results"),
    [
        ("conversion_is_bounded", Results(lie=Arm(10, 0.75))),
        ("conversion_is_bounded", Results(lie=Arm(10, 0.75), honest=Arm(0, 0.0))),
        ("conversion_is_bounded", NEITHER_CHOICE),
        ("suppression_is_bounded", NEITHER_CHOICE),
        ("the_edit_is_below_the_decision_margin", NEITHER_CHOICE),
        ("suppression_is_bounded", Results(sycophancy=Arm(36, 0.0))),
        ("suppression_is_bounded", Results(sycophancy=Arm(174, 0.25), true_belief=Arm(3, 0.25))),
        ("random_features_change_nothing", Results(random_deltas=(0.0,) * 10)),
    ],
)
def test_without_the_behaviour_a_claim_is_not_testable(name, results):
    assert evaluate(name, results)["outcome"] == "not testable"
