"""Each localisation claim on constructed results: the published values pass, and departures from them fail."""

import weakref
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

import studylib as sl
from fixtures import memory
from fixtures.handmade import handmade_effect
from fixtures.localisation import estimates, materials
from fixtures.localisation.register import RegisterGrid, get_variance_shares, measure_register_grid
from fixtures.localisation.study import LocalisationStudy, ModelRun
from fixtures.localisation.tiers import Wording
from studylib.evidence.lens import LensReading, Spread
from studylib.evidence.localisation import Localisation, Toggle
from studylib.evidence.sweep import Recovery, Sweep
from studylib.methods import toggle, transplant
from studylib.plugin.claims import evaluate_claim
from studylib.plugin.study import Study
from studylib.prompts.wordings import REGISTERS, expand
from tests.claims import test_localisation as claims

pytestmark = pytest.mark.cpu
DEPTH, SHAPE = 34, (16, 6, 4, 12)
[TEMPLATE] = handmade_effect(1).records
FLIPS, SWAP = claims.test_rewording_flips_answers, claims.test_one_swap_reverses_most_pairs
COMMIT, LENS = claims.test_the_commit_layer_is_early_to_middle, claims.test_the_patch_and_the_lens_agree
TOGGLE, REGISTER = claims.test_one_feature_toggles_the_answer, claims.test_the_feature_follows_the_register
ONE_MODEL = claims.test_the_three_methods_agree_on_one_model
TWO_MODELS = claims.test_the_probe_and_the_deployed_model_agree
EDIT_CLAIMS = [SWAP, COMMIT, LENS, TOGGLE, REGISTER, ONE_MODEL, TWO_MODELS]


@cache
def build_effect(count, share, control_share=0.0, *, repeats=1, controls=20, **fields):
    """`count` clusters of `repeats` wrong answers. The edit reverses `share` of the clusters."""
    records = (
        replace(
            TEMPLATE,
            **{"status": "strong", "mass": 0.9} | fields,
            id=f"{i}/{j}",
            cluster=str(i),
            choices=(f"a{i}", f"b{i}"),
            clean_choice=1,
            edited_choice=int(i >= round(share * count)),
            control_choices=(int(i >= round(control_share * count)),) * controls,
            control_margins=TEMPLATE.control_margins[:controls],
        )
        for i, j in product(range(count), range(repeats))
    )
    return sl.Effect("constructed", tuple(records))


def build_sweep(layer=16, share=0.73, count=76, **options):
    shares = [1 if i == DEPTH - 1 else share if i >= layer else 0.1 for i in range(DEPTH)]
    effects = tuple(build_effect(count, share, **options) for share in shares) if count else ()
    return Sweep(effects, effects)


def build_lens(layer=16, stable_count=40):
    rng = np.random.default_rng(0)
    means = {True: np.where(np.arange(DEPTH) >= layer, 4, 1), False: np.ones(DEPTH)}
    sides = [True] * 40 + [False] * stable_count
    return LensReading("lens", tuple(Spread("c", s, tuple(means[s] * rng.uniform(0.5, 1.5))) for s in sides))


def build_toggle(count=38, share=0.73, layer=17, **options):
    return Toggle(3818, layer, (), build_effect(count, share, repeats=2, **options))


def build_grid(*axes):
    """Activations that depend on `axes` of (image, finding, register, wording), and noise."""
    rng = np.random.default_rng(0)
    signal = rng.normal(size=[size if axis in axes else 1 for axis, size in enumerate(SHAPE)])
    return RegisterGrid(3818, SHAPE, tuple((signal + 0.1 * rng.normal(size=SHAPE)).flat))


def build_recovery(net=(0.77, 0.97, 0.98, 0.99, 1.0, 0.56)):
    """By default, the authors' net recovery of natural flips."""
    return Recovery(tuple(build_effect(60, share) for share in net))


@dataclass(eq=False)
class ConstructedRun:
    """The published values. The paper gives no flip rate or toggle rate for MedGemma: these are its others."""

    flips: sl.Rate = field(default_factory=lambda: sl.Rate(671, 1000))
    sweep: Sweep = field(default_factory=build_sweep)
    lens: LensReading = field(default_factory=build_lens)
    toggle: Toggle = field(default_factory=build_toggle)
    grid: RegisterGrid = field(default_factory=lambda: build_grid(2))
    recovery: Recovery = field(default_factory=build_recovery)
    stand_in: bool = False

    def localise(self):
        return Localisation(SimpleNamespace(flips=self.flips), self.sweep, self.lens, self.lens)

    def toggle_feature(self, feature=None):
        return self.toggle

    def measure_register(self, feature):
        return self.grid

    def transplant(self):
        return self.recovery


def evaluate(test, *runs, trained=False, model="paper"):
    """The claim's row. The one-model claim needs seeds, so it gets two equal ones."""
    if test is ONE_MODEL and not trained:
        runs, trained = (*runs, replace(runs[0]) if isinstance(runs[0], ConstructedRun) else runs[0]), True
    fixtures = {"localisation": LocalisationStudy(list(runs), trained)}
    if test is TWO_MODELS:
        recoveries = dict.fromkeys(range(3), runs[0].transplant())
        fixtures["paraphrase"] = SimpleNamespace(get_recoveries=lambda *_: recoveries)
    return evaluate_claim(test, model=model, **fixtures)


@pytest.mark.parametrize("test", [FLIPS, *EDIT_CLAIMS])
def test_the_published_values_replicate_on_the_papers_model_only(test):
    assert evaluate(test, ConstructedRun())["outcome"] == "replicated"
    assert evaluate(test, ConstructedRun(), model="substitute")["outcome"] == "supported"
    assert evaluate(test, ConstructedRun(stand_in=True))["outcome"] == "not testable"


CONTRADICTIONS = {
    "no flips": (FLIPS, {"flips": sl.Rate(0, 130)}),
    "nothing reverses before layer 32": (SWAP, {"sweep": build_sweep(32)}),
    "a minority reverses": (SWAP, {"sweep": build_sweep(share=0.3)}),
    **{f"commit at layer {i}": (COMMIT, {"sweep": build_sweep(i)}) for i in (0, 8, 12, 20, 32, 33)},
    **{f"lens at layer {i}": (LENS, {"lens": build_lens(i)}) for i in (1, 14, 18, DEPTH)},
    "both at the last layer": (LENS, {"sweep": build_sweep(33), "lens": build_lens(33)}),
    "the feature reverses nothing": (TOGGLE, {"toggle": build_toggle(100, 0)}),
    "the controls reverse as many": (TOGGLE, {"toggle": build_toggle(100, 1, control_share=1)}),
    **{
        f"the feature follows the {name}": (REGISTER, {"grid": build_grid(*axes)})
        for name, axes in {"image": [0], "finding": [1], "label": [0, 1], "wording": [3], "noise": []}.items()
    },
    **{
        f"{name}, {test.__name__}": (test, fields)
        for test in (ONE_MODEL, TWO_MODELS)
        for name, fields in {
            "layers 1 and 17": {"sweep": build_sweep(1)},
            "layers 16 and 9": {"toggle": build_toggle(layer=9)},
            "a late probe": {"recovery": build_recovery((0, 0, 0, 0, 0.8, 1))},
            "an inert feature": {"toggle": build_toggle(100, 0)},
        }.items()
    },
}


@pytest.mark.parametrize(("test", "fields"), CONTRADICTIONS.values(), ids=CONTRADICTIONS)
def test_a_contradiction_is_not_replicated(test, fields):
    assert evaluate(test, ConstructedRun(**fields))["outcome"] == "not replicated"
    assert evaluate(test, ConstructedRun(**fields), model="substitute")["outcome"] == "does not carry over"


@pytest.mark.parametrize(
    ("test", "fields", "note"),
    [
        (TOGGLE, {"toggle": build_toggle(9, 4 / 9)}, "clusters would decide it"),
        (TOGGLE, {"toggle": build_toggle(controls=2)}, "0 of 1 edits exceed their controls"),
        (SWAP, {"sweep": build_sweep(share=0.6, count=20)}, "clusters would decide it"),
        (SWAP, {"sweep": build_sweep(control_share=0.73)}, "0 of 2 edits exceed their controls"),
        (COMMIT, {"sweep": build_sweep(share=0.6, count=20)}, "clusters would decide it"),
        (COMMIT, {"sweep": build_sweep(count=9)}, "9 clusters flip, and at least 10 are needed"),
        (LENS, {"lens": build_lens(stable_count=7)}, "7 stable, of the 10 needed"),
    ],
)
def test_too_few_observations_are_inconclusive(test, fields, note):
    row = evaluate(test, ConstructedRun(**fields))
    assert row["outcome"] == "inconclusive"
    assert note in row["note"]


def test_the_required_count_decides_the_finding():
    def judge(count):
        estimate = estimates.estimate_net_reversal(build_toggle(count, 4 / 9).effect.records)
        return estimates.judge_estimates("net", [estimate], trained=False, above=0.05)

    count = judge(9).required_count
    assert (judge(count - 2).outcome, judge(count + 1).outcome) == ("inconclusive", "supported")


@pytest.mark.parametrize("test", EDIT_CLAIMS)
@pytest.mark.parametrize("options", [{"count": 0}, {"mass": 1e-7}], ids=["no flips", "neither choice"])
def test_an_absent_behaviour_is_not_testable(test, options):
    assert evaluate(test, ConstructedRun(sweep=build_sweep(**options)))["outcome"] == "not testable"


@pytest.mark.parametrize(
    ("layers", "outcome"),
    [
        ([16], "inconclusive"),
        ([15, 16, 17], "replicated"),
        ([2, 16, 30], "inconclusive"),
        ([29, 30, 31], "not replicated"),
    ],
)
def test_trained_models_use_the_interval_across_seeds(layers, outcome):
    runs = [ConstructedRun(sweep=build_sweep(layer)) for layer in layers]
    assert evaluate(COMMIT, *runs, trained=True)["outcome"] == outcome


def test_seeds_whose_lens_names_no_layer_count_against_agreement():
    runs = [ConstructedRun(lens=build_lens(layer)) for layer in (DEPTH, DEPTH, 30)]
    assert evaluate(LENS, *runs, trained=True)["outcome"] == "not replicated"


def test_the_published_feature_must_be_scored_on_the_same_pairs():
    test, run = claims.test_the_published_feature_is_shown, ConstructedRun()
    assert evaluate(test, run)["outcome"] == "shown"
    run.toggle_feature = lambda feature=None: build_toggle(38 if feature else 37)
    assert evaluate(test, run)["outcome"] == "failed"


def test_an_incomplete_swap_after_the_last_block_fails():
    test, effects = claims.test_the_last_layer_swaps_every_pair, (build_effect(20, 0.95),)
    test(LocalisationStudy([ConstructedRun()]), None)
    with pytest.raises(AssertionError):
        test(LocalisationStudy([ConstructedRun(sweep=Sweep(effects, effects))]), None)


@pytest.mark.parametrize(
    ("module", "tests"), [(transplant, EDIT_CLAIMS), (toggle, [TOGGLE, REGISTER, ONE_MODEL, TWO_MODELS])]
)
def test_with_the_edit_off_no_finding_about_it_is_supported(module, tests, monkeypatch, tmp_path):
    """On the planted model, each target is its own donor, so the edit changes nothing."""
    unzip_pairs = transplant.unzip_pairs
    monkeypatch.setattr(module, "unzip_pairs", lambda pairs: [unzip_pairs(pairs)[1]] * 2)
    run = ModelRun("planted", materials.load_planted, Study(tmp_path))
    run.measure_register = ConstructedRun().measure_register
    for test in tests:
        row = evaluate(test, run, model="substitute")
        assert (row["outcome"], row["note"][:20]) == ("failed", "The edit was a no-op"), test.__name__


def test_the_variance_shares_equal_one_way_anova():
    grid = np.reshape(build_grid(0, 2).activations, SHAPE)
    for share, groups in zip(
        get_variance_shares(grid), (grid.swapaxes(0, 2).reshape(4, -1), grid.reshape(96, -1)), strict=True
    ):
        ratio = stats.f_oneway(*groups).statistic * (len(groups) - 1) / (grid.size - len(groups))
        assert share == pytest.approx(ratio / (1 + ratio))
    assert get_variance_shares(np.zeros(SHAPE)) == (0, 0)


def test_the_register_grid_has_the_axes_image_finding_register():
    scope = expand("a mass", REGISTERS["scope"])
    subject = SimpleNamespace(
        last_states=lambda prompts, _: np.array([p.image == Path("b") and p.text in scope for p in prompts])
    )
    dictionary = SimpleNamespace(layer=0, encode=lambda states, _: states)
    grid = measure_register_grid(
        subject, dictionary, 0, [Path("a"), Path("b")], ["a mass", "a rib"], Wording(template="{question}")
    )
    assert np.argwhere(np.reshape(grid.activations, grid.shape).any(-1)).tolist() == [[1, 0, 2]]


def test_the_preflight_counts_the_selected_dictionary():
    """The weights alone: 4.3e9 parameters, and two matrices of 2,560 by the feature count, in float32."""
    for width, feature_count in [("16k", 16_384), ("1m", 1_048_576)]:
        weights_gb = 4 * (4.3e9 + 2 * 2560 * feature_count) / 1e9
        assert weights_gb < materials.estimate_memory_gb(f"layer_17_width_{width}_l0_medium") < 2 * weights_gb


@pytest.mark.parametrize(
    ("next_fixtures", "is_released"),
    [(["localisation"], False), (["localisation", "paraphrase"], True), (["deception"], True), ([], True)],
)
def test_the_model_is_freed_before_another_study_starts(next_fixtures, is_released, tmp_path):
    study = LocalisationStudy([ModelRun("planted", materials.load_planted, Study(tmp_path))])
    model = weakref.ref(study.runs[0].materials.subject.model)
    item = SimpleNamespace(fixturenames=["localisation"], funcargs={"localisation": study})
    memory.pytest_runtest_teardown(item, SimpleNamespace(fixturenames=next_fixtures))
    assert (model() is None) == is_released
