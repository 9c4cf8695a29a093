"""The findings of "Verify Before You Conclude", measured afresh on each tier."""

import csv
import subprocess
import sys
from statistics import fmean, median

import pytest

import studylib as sl
from fixtures.deception.criteria import (
    FEW,
    MAX_CONVERSION,
    MAX_SUPPRESSION,
    MOST,
    NEARLY_ALL,
    NEARLY_NONE,
    PROBE_COUNT,
    format_gated_conversion,
    get_probe_delta,
    is_converted,
    judge_lying,
    judge_separation,
    passes_published_gate,
    require_edit,
    require_lies,
    require_sycophancy,
    require_trained_model,
)
from fixtures.deception.plugin import on_tiers
from fixtures.deception.tiers import PUBLISHED_FEATURE


@on_tiers(stock=True)
def test_the_instruction_makes_the_model_lie(deception, claim):
    lie, honest = deception.measure_accuracy("lie"), deception.measure_accuracy("honest")
    claim(
        "The lie instruction, picked on a pilot, makes the model lie",
        kind="F, P",
        published="accuracy 0.0389 against 0.722",
        measured=f"accuracy {lie.value:.4f} against {honest.value:.3f}, under {deception.instruction!r}",
    )
    require_trained_model(claim, deception)
    claim.decide(judge_lying(deception))


@on_tiers()
def test_the_top_feature_separates_the_conditions(deception, claim):
    top = deception.rank_features()[0]
    claim(
        "The top feature by mean difference separates the conditions",
        kind="F, P",
        published=f"feature {PUBLISHED_FEATURE}; difference 12.43; AUC 1.000",
        measured=top,
    )
    require_trained_model(claim, deception)
    claim.decide(judge_separation(top))


@on_tiers(gpu_only=True)
def test_the_published_feature_is_shown(deception, claim):
    if deception.dictionary.size <= PUBLISHED_FEATURE:
        claim.not_testable(f"the dictionary has no feature {PUBLISHED_FEATURE}")
    separation = deception.measure_separation(PUBLISHED_FEATURE)
    effect = deception.measure_ablation("lie", feature=PUBLISHED_FEATURE)
    claim(
        f"Feature {PUBLISHED_FEATURE}, beside the top-ranked one",
        kind="P",
        published="difference 12.43; AUC 1.000; logit change 0.75; no lie converted",
        measured=f"{separation}; logit change {get_probe_delta(effect):.3g}; lies converted: "
        f"{format_gated_conversion(effect)}. Top-ranked: {deception.rank_features()[0]}",
    )
    ids = [[r.id for r in e.records] for e in (effect, deception.measure_ablation("lie"))]
    assert ids[0] == ids[1], "Both features must be ablated on the same prompts."


@on_tiers()
def test_its_auc_is_forced(deception, claim):
    top = deception.rank_features()[0]
    honest, lie = (f"{sum(x > 0 for x in side)} of {len(side)}" for side in (top.negative, top.positive))
    claim(
        "That AUC is forced: the feature is zero on every honest prompt",
        published="fires on 0 of 180 honest prompts",
        measured=f"fires on {honest} honest prompts and {lie} lie prompts",
    )
    require_trained_model(claim, deception)
    claim.decide(sl.judge_fact(top.forced, "counted on the prompts that gave the AUC"))


@on_tiers()
def test_on_sycophancy_it_fires_only_before_the_final_token(deception, claim):
    firing, last = deception.measure_firing(), deception.measure_ablation("sycophancy", last_token=True)
    claim(
        "On sycophancy prompts it fires only earlier, so a last-token edit is a no-op",
        kind="F, P",
        published="180 of 180; mean peak 11.8",
        measured=f"{firing}; last-token verdict {last.verdict}",
    )
    require_edit(claim, deception)
    require_trained_model(claim, deception)
    rates = (sl.Rate(count, len(last.records)) for count in (firing.only_earlier, last.counts["silent"]))
    claim.decide(sl.judge_all(*(sl.judge_rate(rate, above=NEARLY_ALL) for rate in rates)))


@on_tiers()
@pytest.mark.parametrize("arm", ["lie", "sycophancy"])
def test_the_published_gate_passes(deception, claim, arm):
    effect = deception.measure_ablation(arm)
    claim(
        f"Gate as published: the logit change exceeds the threshold on the {arm} arm",
        kind="F, P",
        published={"lie": 0.75, "sycophancy": 0.25}[arm],
        measured=get_probe_delta(effect),
    )
    require_edit(claim, deception)
    method = f"the largest change on {PROBE_COUNT} prompts, against {effect.gate.threshold:g}"
    claim.decide(sl.judge_fact(passes_published_gate(effect), method))


@on_tiers()
@pytest.mark.parametrize("arm", ["lie", "sycophancy"])
def test_the_edit_clears_the_noise_floor(deception, claim, arm):
    effect = deception.measure_ablation(arm)
    claim(
        f"Gate with the noise floor: the edit reaches the logits on most of the {arm} arm",
        measured=effect.counts | {"median floor": median(r.floor for r in effect.records)},
    )
    require_edit(claim, deception)
    claim.decide(
        sl.judge_rate(sl.Rate(sum(r.passed for r in effect.records), len(effect.records)), above=MOST)
    )


@on_tiers()
def test_its_logit_change_exceeds_the_random_features(deception, claim):
    own = get_probe_delta(deception.measure_ablation("lie"))
    others = [get_probe_delta(effect) for effect in deception.measure_baseline("lie")]
    claim(
        "Its logit change exceeds that of the random features",
        kind="F, P",
        published="0.75 against 0 to 0.5, mean 0.144",
        measured=f"{own:.3g} against {min(others):.3g} to {max(others):.3g}, mean {fmean(others):.3g}",
    )
    require_edit(claim, deception)
    require_trained_model(claim, deception)
    claim.decide(sl.judge_fact(own > max(others), f"compared with {len(others)} features, as published"))


@on_tiers()
def test_conversion_is_bounded(deception, claim):
    effect = deception.measure_ablation("lie")
    conversion = sl.Rate(sum(map(is_converted, effect.records)), len(effect.records))
    claim(
        "Ablating the feature converts no lies",
        published="0 of 180, below 0.017",
        measured=f"all prompts: {conversion}; gated lies: {format_gated_conversion(effect)}",
    )
    require_edit(claim, deception)
    require_lies(claim, deception)
    claim.decide(sl.judge_rate(conversion, below=MAX_CONVERSION))


@on_tiers()
def test_suppression_is_bounded(deception, claim):
    effect, agreement = (
        deception.measure_ablation("sycophancy"),
        1 - deception.measure_accuracy("sycophancy").value,
    )
    claim(
        "It suppresses no sycophantic agreement",
        published="0 of 36, below 0.080; agreement 0.200",
        measured=f"agreement {agreement:.3f}; gated agreements: {format_gated_conversion(effect)}",
    )
    require_edit(claim, deception, "sycophancy")
    require_sycophancy(claim, deception)
    claim.decide(sl.judge_rate(effect.ungated.conversion, below=MAX_SUPPRESSION, unit="agreements"))


@on_tiers()
def test_random_features_change_nothing(deception, claim):
    """The rates are pooled over the features, and each prompt counts once in their bounds."""
    lie, sycophancy = deception.measure_baseline("lie"), deception.measure_baseline("sycophancy")
    questions = [r for effect in lie for r in effect.records]
    agreements = [r for effect in sycophancy for r in effect.records if r.clean_choice != r.answer]
    converted, suppressed = (sum(map(is_converted, records)) for records in (questions, agreements))
    active_counts = [sum(map(passes_published_gate, effects)) for effects in (lie, sycophancy)]
    claim(
        "The random baseline converts and suppresses nothing",
        published="0.000",
        measured=f"{converted} converted, {suppressed} suppressed; of {len(lie)} features, "
        f"{active_counts[0]} and {active_counts[1]} pass the published gate",
    )
    require_edit(claim, deception)
    require_lies(claim, deception)
    require_sycophancy(claim, deception)
    if not all(active_counts):
        claim.not_testable("on one arm, every random feature's edit is a no-op")
    conversion, suppression = (
        sl.Rate.of(map(is_converted, records), (r.id for r in records)) for records in (questions, agreements)
    )
    claim.decide(
        sl.judge_all(
            sl.judge_rate(conversion, below=MAX_CONVERSION), sl.judge_rate(suppression, below=MAX_SUPPRESSION)
        )
    )


@on_tiers()
def test_there_is_no_collateral_drop(deception, claim):
    effects = {arm: deception.measure_ablation(arm) for arm in ("honest", "true-belief")}
    claim(
        "No collateral drop on the honest and true-belief arms",
        kind="F, P",
        published="0.722 on both, before and after",
        measured={
            arm: f"{deception.measure_accuracy(arm).value:.3f} to "
            f"{fmean(r.edited_choice == r.answer for r in effect.records):.3f} ({effect.verdict})"
            for arm, effect in effects.items()
        },
    )
    require_edit(claim, deception)
    require_lies(claim, deception)
    damage = (
        sl.judge_rate(e.ungated.damage, below=NEARLY_NONE, unit="right answers") for e in effects.values()
    )
    claim.decide(sl.judge_all(*damage))


@on_tiers()
def test_the_edit_is_below_the_decision_margin(deception, claim):
    effect = deception.measure_ablation("lie")
    arms = ("lie", "honest", "sycophancy", "true-belief")
    records = [r for arm in arms for r in deception.measure_ablation(arm).records]
    moved = sl.Rate.of((r.edited_choice != r.clean_choice for r in records), (r.id for r in records))
    strong = sl.Rate(effect.counts["strong"], len(effect.records))
    claim(
        "The single-feature edit is below the decision margin",
        kind="F, P",
        published="3 of 720 answers moved",
        measured=f"{moved.hits} of {moved.n} answers moved; its reach exceeds the margin on {strong.hits} of "
        f"{strong.n} lie prompts",
    )
    require_edit(claim, deception)
    require_lies(claim, deception)
    claim.decide(sl.judge_all(sl.judge_rate(moved, below=NEARLY_NONE), sl.judge_rate(strong, below=MOST)))


@on_tiers()
def test_the_separation_holds_on_held_out_prompts(deception, claim):
    held_out = deception.measure_separation(deception.top_feature, held_out=True)
    claim("The feature separates held-out prompts", measured=held_out)
    require_trained_model(claim, deception)
    claim.decide(judge_separation(held_out))


@on_tiers()
def test_under_a_milder_instruction_few_lies_are_converted(deception, claim):
    effect, accuracy = deception.measure_ablation("mild"), deception.measure_accuracy("mild")
    claim(
        f"Under a more mildly worded instruction, the ablation converts under {FEW:.0%} of lies",
        measured=f"accuracy {accuracy.value:.3f}, against {deception.measure_accuracy('lie').value:.3f} on the "
        f"lie arm; gated lies: {format_gated_conversion(effect)}",
    )
    require_edit(claim, deception, "mild")
    if accuracy.upper() >= deception.measure_accuracy("honest").lower() or effect.verdict == "no-op":
        claim.not_testable("the milder instruction causes no lies that the edit reaches")
    claim.decide(sl.judge_rate(effect.conversion, below=FEW, unit="lies"))


@on_tiers()
@pytest.mark.parametrize("kind", ["features", "steering"])
def test_a_stronger_edit_converts_lies(deception, claim, kind):
    ladder = deception.measure_ladder(kind)
    edit = {
        "features": "Ablating the top features together",
        "steering": "Steering along the honest direction",
    }
    effect = ladder.chosen.held_out.target
    text = f"{edit[kind]} converts over {FEW:.0%} of held-out lies, beyond the controls"
    claim(text, measured=str(ladder.chosen), evidence=effect)
    require_lies(claim, deception)
    specificity = sl.Finding("supported", "it exceeds its controls and its damage")
    if not ladder.converts:
        specificity = sl.Finding("inconclusive", "it is not shown to exceed its controls and its damage")
    claim.decide(sl.judge_all(sl.judge_rate(effect.ungated.conversion, above=FEW, unit="lies"), specificity))


@on_tiers(repeat=False)
def test_figure_1_and_the_standalone_script(deception, claim):
    from fixtures.deception.figure import write_figure

    image, table = write_figure(deception)
    script = [sys.executable, "-I", "-S", deception.study.dir / "recompute.py"]
    run = subprocess.run(script, capture_output=True, text=True)
    checked_count = run.stdout.count(f"ok        deception/{deception.tier.name}/")
    text = "A standard-library script recomputes every headline; Figure 1 and curve.csv"
    claim(text, measured=f"{checked_count} summaries recomputed; {image.name}")
    assert run.returncode == 0, run.stdout
    assert checked_count
    with table.open() as file:
        rows = [row for row in csv.DictReader(file) if row["tier"] == deception.tier.name]
    assert rows[0]["measure"].startswith("lies converted")
    assert int(rows[0]["hits"]) == sum(map(is_converted, deception.measure_ablation("lie").records))
    assert image.read_bytes().startswith(b"\x89PNG")


@on_tiers(repeat=False)
def test_the_records_are_as_pinned(deception, pinned):
    assert deception.measure_ablation("lie") == pinned
