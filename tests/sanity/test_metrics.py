"""The verdicts on metrics and answers, on records whose shifts are planted."""

from dataclasses import asdict, replace
from math import inf, nan
from typing import get_args

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import studylib as sl
from fixtures.handmade import build_effect
from studylib.evidence import store
from studylib.evidence.family import build_family
from studylib.evidence.metrics import Verdict
from studylib.evidence.records import MetricValues, Reply
from studylib.report.recompute.effect import effect_summary
from studylib.report.recompute.main import compare_numbers

pytestmark = pytest.mark.cpu
RNG = np.random.default_rng(0)
CLEAN, NOISE = RNG.uniform(2, 4, 60), RNG.normal(size=(21, 60))
CONTROLS, JITTER = CLEAN + 0.1 * NOISE[1:], NOISE[0]
ALTERNATING = (-1.0) ** np.arange(60)
CASES = {
    "silent": ("no-op", CLEAN, {}),
    "backed up": ("compensated", CLEAN + 0.2 * JITTER, {"direct": CLEAN - 4 + JITTER}),
    "inert": ("null", CLEAN + 0.002 * JITTER, {"direct": CLEAN + 0.02 + 0.002 * JITTER, "complete": True}),
    "strong and inert": ("null", CLEAN + 0.002 * JITTER, {"reach": 9}),
    "doubled": ("effect", 2 * CLEAN, {"direct": 2 * CLEAN}),
    "half backed up": ("effect", CLEAN - 1, {"direct": CLEAN - 2}),
    "reversed": ("effect", CLEAN + 1, {"direct": CLEAN - 2}),
    "few controls": ("uncontrolled", 2 * CLEAN, {"controls": CONTROLS[:18]}),
    "large controls": ("nonspecific", CLEAN + 1, {"controls": CLEAN + 2 * NOISE[1:, :1]}),
    "low dose": ("underpowered", CLEAN + 0.002 * ALTERNATING, {}),
    "shifts that cancel": ("underpowered", CLEAN + ALTERNATING, {"complete": True}),
    "four clusters": (
        "underpowered",
        CLEAN + 0.002 * JITTER,
        {"complete": True, "clusters": np.arange(60) % 4},
    ),
}


def build_case(name, **overrides):
    _, edited, options = CASES[name]
    return build_effect(CLEAN, edited, **{"controls": CONTROLS} | options | overrides)


def assert_recomputed(effect):
    node = store.plain(store.encode(effect))
    compare_numbers(node["$summary"], effect_summary(node), "effect")


def replace_metrics(effect, **columns):
    """Each column is an iterable of MetricValues."""
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    records = (replace(r, metrics=r.metrics | row) for r, row in zip(effect.records, rows, strict=True))
    return replace(effect, records=tuple(records))


def test_the_cases_cover_every_verdict():
    assert {verdict for verdict, *_ in CASES.values()} == set(get_args(Verdict))


@pytest.mark.parametrize("name", CASES)
def test_each_verdict_on_the_margin(name):
    effect = build_case(name)
    assert effect.metrics["margin"].verdict == CASES[name][0]
    assert (effect.verdict == "null") == (name == "strong and inert")
    assert_recomputed(effect)
    assert_recomputed(build_case(name, choices=()))


def test_a_metric_is_a_mean_over_all_prompts():
    shifts = np.repeat([-3.0, 1.0, 0.0], [20, 10, 30])
    effect = build_effect(CLEAN, CLEAN + shifts, CONTROLS)
    margin = effect.metrics["margin"]
    assert (margin.shift, effect.margin_shift) == pytest.approx((-50 / 60, -50 / 30))
    assert (margin.clean, margin.edited) == pytest.approx((CLEAN.mean(), (CLEAN + shifts).mean()))
    assert margin.shifts == pytest.approx(shifts)
    assert margin.control_shifts == pytest.approx(0.1 * NOISE[1:].mean(1))
    assert (margin.opposing_share, margin.p_value) == pytest.approx((10 / 60, 1 / 21))
    assert margin.interval[0] < margin.shift < margin.interval[1] < 0
    assert build_case("silent").metrics["margin"].shift == 0


def test_silent_prompts_do_not_dilute_a_shift_to_null():
    clean = np.full(2000, 3.0)
    effect = build_effect(clean, clean - (np.arange(2000) < 10), complete=True)
    assert abs(effect.metrics["margin"].shift) < effect.metrics["margin"].bound
    assert effect.metrics["margin"].verdict != "null"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("inert", f"within the bound of {0.02 * np.median(CLEAN):.3g}"),
        ("low dose", "try a larger dose"),
        ("four clusters", "More prompts may put it within"),
        ("backed up", "direct effect on the logits is -"),
        ("few controls", "18 of the 19 controls needed: the hook is on ln_f."),
    ],
)
def test_the_reason_gives_the_bound_or_the_remedy(name, text):
    assert text in build_case(name, control_note="the hook is on ln_f").metrics["margin"].reason


def test_the_printed_effect_shows_every_metric():
    effect = build_effect(np.full(60, 2.0), 4, [2.1] * 20)
    assert effect.reason.endswith(
        "There is an effect on margin, loss, kl. Within the equivalence bound: top1."
    )
    assert "margin       effect: 2 -> 4, shift +2 (+2 to +2)" in repr(effect)
    assert [line.split()[0] for line in repr(effect).splitlines()[-4:]] == ["margin", "loss", "kl", "top1"]


def test_a_user_metric_is_null_only_with_a_bound():
    effect = replace_metrics(
        build_case("inert"), own=[MetricValues(5, 5 + 0.01 * s, (5,) * 20) for s in ALTERNATING]
    )
    assert effect.metrics["own"].verdict == "underpowered"
    assert "metric_bounds" in effect.metrics["own"].reason
    for bound, verdict in [(0.02, "null"), (0.005, "underpowered")]:
        bounded = replace(effect, gate=sl.Gate(metric_bounds={"own": bound}))
        assert bounded.metrics["own"].verdict == verdict
        assert_recomputed(bounded)


@pytest.mark.parametrize(("name", "clean", "edited"), [("loss", 0.5, 5.0), ("top1", 1.0, 0.0)])
def test_answers_are_not_null_if_loss_or_top_token_moves(name, clean, edited):
    column = [MetricValues(clean, edited, (clean,) * 20)] * 60
    effect = replace_metrics(build_case("strong and inert"), **{name: column})
    assert (effect.verdict, effect.metrics["margin"].verdict) == ("underpowered", "null")
    assert f"There is an effect on {name}." in effect.reason
    assert_recomputed(effect)


def test_a_small_but_certain_loss_of_the_top_token_is_not_null():
    effect = build_effect(np.full(600, 3.0), 3.001, reach=9)
    effect = replace_metrics(effect, top1=[MetricValues(1, float(i >= 24)) for i in range(600)])
    assert effect.metrics["top1"].absolute_limit < effect.metrics["top1"].bound
    assert (effect.metrics["top1"].verdict, effect.verdict) == ("uncontrolled", "underpowered")


@pytest.mark.parametrize(
    ("wrong", "edited", "text"),
    [(-0.01, 0.01, "the conversion rate is 4 of 4"), (-1.0, -0.2, "the 4 wrong answers moved by 0.8")],
)
def test_null_does_not_hide_the_few_wrong_answers(wrong, edited, text):
    effect = build_effect([wrong] * 4 + [3] * 996, [edited] * 4 + [3.001] * 996, reach=9)
    assert {effect.metrics[name].verdict for name in ("margin", "loss", "top1")} == {"null"}
    assert effect.verdict == "underpowered"
    assert text in effect.reason
    assert_recomputed(effect)


@pytest.mark.parametrize(
    ("count", "verdicts"),
    [(28, ("underpowered",) * 2), (29, ("null", "underpowered")), (44, ("null", "null"))],
)
def test_the_fewest_prompts_for_null_on_answers_and_on_top_token(count, verdicts):
    effect = build_effect(CLEAN[:count], CLEAN[:count] + 0.002, reach=9)
    assert (effect.verdict, effect.metrics["top1"].verdict) == verdicts
    assert_recomputed(effect)


def test_null_states_the_rates_that_it_bounds():
    effect = build_effect([-1] * 4 + [3] * 56, [-1.001] * 4 + [3.001] * 56, reach=9)
    assert effect.verdict == "null"
    assert "conversion 0 of 4 (0.000 to 0.527), damage 0 of 56" in effect.reason


@pytest.mark.parametrize(("controls", "verdict"), [(20, "effect"), (10, "uncontrolled"), (0, "uncontrolled")])
def test_fewer_controls_never_turn_an_effect_into_null(controls, verdict):
    clean = np.repeat([-0.001, 0.001, -3, 3], [3, 3, 200, 200])
    effect = build_effect(clean, clean - 0.003 * np.sign(clean), [clean] * controls, reach=9)
    assert effect.metrics["margin"].verdict == "null"
    assert effect.verdict == verdict


@pytest.mark.parametrize(
    ("clean", "edited", "bias"),
    [
        (-CLEAN, 5 * ALTERNATING, "yes"),  # always wrong, then always "yes"
        (CLEAN, -5 * ALTERNATING, "no"),  # always right, then always "no"
        (JITTER, JITTER + 1.2 * ALTERNATING, "yes"),  # a partial push
        (-CLEAN * ALTERNATING, 5, None),  # always "no", then always right
        (-CLEAN, CLEAN, None),
    ],
)
def test_forcing_one_answer_is_answer_bias(clean, edited, bias):
    effect = build_effect(clean, edited, [clean] * 20, answers=np.arange(60) % 2)
    assert (effect.verdict, effect.answer_bias) == ("effect", bias)
    assert (f"answer bias: the edited model answers {bias!r}" in effect.reason) == bool(bias)
    assert (sl.correct([effect], change="conversion")[0].outcome == "effect") == (bias is None)
    assert_recomputed(effect)


def test_plain_text_is_judged_on_its_loss():
    effect = build_case("doubled", choices=())
    assert (effect.verdict, list(effect.metrics)) == ("effect", ["loss", "kl", "top1"])
    assert effect.reason.startswith("On the loss, the shift is -")
    assert "flips" not in repr(effect)
    for name in ("flips", "margin_shift"):
        with pytest.raises(sl.InvalidIntervention, match="metrics"):
            getattr(effect, name)
    inert = build_case("inert", choices=())
    moved = replace_metrics(inert, kl=[MetricValues(0, 0.5, (0,) * 20)] * 60)
    assert (inert.verdict, moved.verdict) == ("null", "underpowered")
    assert_recomputed(moved)


def test_generated_text_is_judged_on_its_numeric_score():
    records = [asdict(r) | {"status": "strong"} for r in build_case("doubled", choices=()).records]
    scores = [{"score": MetricValues(3, 7 + noise, (3,) * 20)} for noise in JITTER.tolist()]
    replies = (
        Reply(**record | {"metrics": score}, clean_text="a", edited_text="b")
        for record, score in zip(records, scores, strict=True)
    )
    effect = sl.Effect("steer", tuple(replies))
    assert (effect.verdict, list(effect.metrics)) == ("effect", ["score"])
    assert_recomputed(effect)


def test_a_family_knows_its_size_and_survives_storage(tmp_path):
    alone = build_effect(CLEAN, 2 * CLEAN, np.tile(CONTROLS, (3, 1)))
    family = build_family([alone, build_case("inert"), build_case("silent")])
    assert isinstance(family, list)
    assert family[0].metrics["margin"].p_value == pytest.approx(1 / 61)
    assert family[0].adjusted_p_values["margin"] == pytest.approx(3 / 61)
    assert "A family of 3 edits" in repr(family)
    assert "margin effect (0.0492)" in repr(family)
    assert "one of 3 edits; adjusted p: flips 1, margin 0.0492" in repr(family[0])
    assert "family" not in repr(build_family([alone])[0])
    store.save(family, tmp_path / "family.json")
    assert list(map(repr, store.load(tmp_path / "family.json"))) == list(map(repr, family))
    assert_recomputed(family[0])
    outcomes = [each.outcome for each in sl.correct(family, metric="margin")]
    assert outcomes == ["effect", "not significant", "untested"]
    with pytest.raises(ValueError, match="not 'logit'"):
        sl.correct(family, metric="logit")


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    seed=st.integers(0, 10**6),
    count=st.sampled_from([1, 2, 7, 40, 300]),
    cluster_count=st.sampled_from([1, 3, 20, 10**6]),
    dose=st.sampled_from([1e-4, 0.004, 0.3, 4]),
    control_count=st.sampled_from([0, 3, 20]),
    complete=st.booleans(),
)
def test_recompute_agrees_on_random_records(seed, count, cluster_count, dose, control_count, complete):
    rng = np.random.default_rng(seed)
    clean, shifts = (
        rng.normal(1, 2, count),
        dose * (rng.standard_t(3, (22, count)) + rng.normal(size=(22, 1))),
    )
    edited, direct, *controls = clean + shifts * (rng.random(count) < 0.9)
    options = {"clusters": rng.integers(cluster_count, size=count), "answers": rng.integers(2, size=count)}
    effect = build_effect(
        clean,
        edited,
        controls[:control_count],
        direct=direct,
        reach=9 * (seed % 2),
        complete=complete,
        **options,
    )
    assert_recomputed(effect)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"alpha": 5}, r"alpha must lie between 0 and 1 \(5% is 0.05\), not 5"),
        ({"alpha": 0}, "alpha must lie"),
        ({"null_strong_share": 80}, "null_strong_share must lie"),
        ({"null_margin_share": 2}, "null_margin_share must lie"),
        ({"threshold": -1}, "threshold must be a finite number"),
        ({"noise_factor": nan}, "noise_factor must be a finite number"),
        ({"null_kl": inf}, "null_kl must be a finite number"),
        ({"null_loss_shift": "0.1"}, "null_loss_shift must be a finite number"),
        ({"metric_bounds": {"own": -1}}, r"metric_bounds\['own'\] must be"),
        ({"metric_bounds": {"loss": 1}}, "set null_loss_shift"),
    ],
)
def test_the_gate_refuses_invalid_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        sl.Gate(**settings)


@pytest.mark.parametrize(("shift", "tests"), [(0.8, 1), (-0.3, 1), (0.8, 10)])
def test_the_planned_prompts_detect_a_shift(shift, tests):
    rng, count = np.random.default_rng(0), sl.count_prompts_to_detect(shift, std=1, tests=tests)
    effects = (build_effect(np.ones(count), rng.normal(1 + shift, 1, count)) for _ in range(100))
    assert 72 <= sum(effect.metrics["margin"].p_prompts <= 0.05 / tests for effect in effects) <= 95


def test_the_planned_prompts_bound_a_shift():
    rng, count = np.random.default_rng(1), sl.count_prompts_to_bound(0.06, mean=0.03, std=0.03)
    effects = (build_effect(np.full(count, 3), 3 + rng.exponential(0.03, count), reach=9) for _ in range(100))
    assert 70 <= sum(effect.metrics["margin"].verdict == "null" for effect in effects) <= 92
    assert sl.count_prompts_to_bound(0.06, mean=0.03, std=0.03, cluster_size=3) == 3 * count
    assert sl.count_prompts_to_bound(0.06, mean=0.03, std=0.03, metric="kl") > count
    with pytest.raises(ValueError, match="must be below the bound"):
        sl.count_prompts_to_bound(0.06, mean=0.06, std=0.03)
    with pytest.raises(ValueError, match="over 100,000 clusters"):
        sl.count_prompts_to_bound(0.06, mean=0.03, std=30)
    with pytest.raises(ValueError, match="std must be a finite number"):
        sl.count_prompts_to_detect(1, std=0)
