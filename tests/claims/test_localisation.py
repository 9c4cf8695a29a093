"""At which layer a model decides a flip, and which feature toggles it, measured on each tier."""

import math
from dataclasses import replace
from functools import partial

import pytest

import studylib as sl
from fixtures.localisation import estimates
from fixtures.localisation.plugin import get_marks, on_tiers
from fixtures.localisation.tiers import (
    DICTIONARY_TIERS,
    MIDDLE_DEPTH,
    MIN_RATE,
    MIN_REGISTER_EXCESS,
    PUBLISHED_FEATURE,
)
from studylib.evidence.localisation import AGREEMENT_TOLERANCE
from studylib.evidence.sweep import MIN_CLUSTERS, exceeds_controls

THREE_WAY_CLAIM = (
    "The probe, the commit layer and the feature agree: language-side, in an early-to-middle band"
)


def check_testable(claim, localisation):
    """Random weights, and a model that does not answer the task, support no finding."""
    for run in localisation.runs:
        if run.stand_in:
            claim.not_testable("the weights are random")
        if reason := next((e.unanswered for e in run.localise().sweep.to_first[:1]), None):
            claim.not_testable(reason)


def decide_on_flips(claim, localisation, text, published, measure, kind="F, P"):
    """States a claim about an edit, on the runs that have enough flipped clusters.

    `measure(runs, judge)` returns the text to show for each run, the edits' effects and the finding.
    """
    counts = {run: run.localise().sweep.cluster_count for run in localisation.runs}
    if runs := [run for run, count in counts.items() if count >= (2 if run.stand_in else MIN_CLUSTERS)]:
        measured, effects, finding = measure(
            runs, partial(estimates.judge_estimates, trained=localisation.trained)
        )
    else:
        measured, effects = [run.localise().sweep for run in counts], []
        reason = f"{max(counts.values())} clusters flip, and at least {MIN_CLUSTERS} are needed"
        finding = sl.Finding("inconclusive", reason, MIN_CLUSTERS)
    # A swap after the last block changes the answer by construction, so a no-op there is a broken edit.
    effects = [*effects, *(run.localise().sweep.to_first[-1:] for run in counts)]
    claim(text, kind=kind, published=published, measured=" | ".join(map(str, measured)), evidence=effects)
    check_testable(claim, localisation)
    if not any(counts.values()):
        claim.not_testable("no cluster flips")
    claim.decide(finding)


def judge_controls(effects):
    """The permutation tests against the individual controls, which an interval of their mean omits."""
    count = sum(map(exceeds_controls, effects))
    outcome = "supported" if 2 * count > len(effects) else "inconclusive"
    return sl.Finding(outcome, f"{count} of {len(effects)} edits exceed their controls")


def judge_toggles(toggles, judge):
    net = [estimates.estimate_net_reversal(toggle.effect.records) for toggle in toggles]
    finding = judge("share reversed beyond the controls", net, above=MIN_RATE)
    return sl.judge_all(finding, judge_controls([toggle.effect for toggle in toggles]))


def judge_middle_layer(sweeps, judge):
    """Layers are integers, so each threshold lies half a layer outside the band."""
    low, high = (share * len(sweeps[0].to_first) - 1 for share in MIDDLE_DEPTH)
    layers = [estimates.estimate_sweep_layer(sweep) for sweep in sweeps]
    return judge("commit layer", layers, above=math.ceil(low) - 0.5, below=math.floor(high) + 0.5)


def judge_agreement(name, sweeps, others, judge):
    layers, depth = [estimates.estimate_sweep_layer(sweep) for sweep in sweeps], len(sweeps[0].to_first)
    distances = list(map(estimates.estimate_distance, layers, others))
    return sl.judge_all(
        judge(
            f"layers between sweep and {name}",
            distances,
            below=int(depth * AGREEMENT_TOLERANCE) + 0.5,
            maximum=depth,
        ),
        judge("commit layer", layers, below=depth - 1.5),
    )


@on_tiers()
def test_rewording_flips_answers(localisation, claim):
    audits = [run.localise().audit for run in localisation.runs]
    measured = " | ".join(map(str, audits))
    claim("Rewording a question flips the model's answer", published="no rate given", measured=measured)
    check_testable(claim, localisation)
    rates = [estimates.estimate_rate(audit.flips) for audit in audits]
    claim.decide(estimates.judge_estimates("flip rate", rates, trained=localisation.trained, above=MIN_RATE))


@on_tiers()
def test_one_swap_reverses_most_pairs(localisation, claim):
    def measure(runs, judge):
        sweeps = [run.localise().sweep for run in runs]
        layer = len(sweeps[0].to_first) // 2 - 1
        rates = [sweep.reversed(layer) for sweep in sweeps]
        finding = sl.judge_all(
            judge("share reversed", list(map(estimates.estimate_rate, rates)), above=0.5),
            judge_controls([side[layer] for sweep in sweeps for side in (sweep.to_first, sweep.to_second)]),
        )
        return [f"layer {layer} of {len(sweeps[0].to_first)}: {rate}" for rate in rates], [], finding

    text = "A swap after half of the blocks reverses most flipped pairs"
    decide_on_flips(claim, localisation, text, "layer 16 of 34; 73% of pairs", measure)


@on_tiers()
def test_the_commit_layer_is_early_to_middle(localisation, claim):
    def measure(runs, judge):
        sweeps = [run.localise().sweep for run in runs]
        return sweeps, [], judge_middle_layer(sweeps, judge)

    text = "The flip is committed after {:.0%} to {:.0%} of the blocks".format(*MIDDLE_DEPTH)
    decide_on_flips(claim, localisation, text, "layer 16 of 34", measure)


@on_tiers()
def test_the_patch_and_the_lens_agree(localisation, claim):
    def measure(runs, judge):
        results = [run.localise() for run in runs]
        measured = [f"patch: layer {r.sweep.commit_layer}. {r.lens}. {r.logit_lens}" for r in results]
        if not (valid := [result for result in results if result.lens.has_min_clusters]):
            return measured, [], sl.Finding("inconclusive", results[0].lens.reason, MIN_CLUSTERS)
        layers = [estimates.estimate_lens_layer(result.lens) for result in valid]
        return measured, [], judge_agreement("lens", [result.sweep for result in valid], layers, judge)

    text = "The residual patch and the Jacobian lens agree on the commit layer"
    decide_on_flips(claim, localisation, text, "both layer 16 of 34", measure)


@on_tiers(*DICTIONARY_TIERS)
def test_one_feature_toggles_the_answer(localisation, claim):
    def measure(runs, judge):
        toggles = [run.toggle_feature() for run in runs]
        return toggles, [toggle.effect for toggle in toggles], judge_toggles(toggles, judge)

    text = "One SAE feature, toggled alone, flips the answer"
    decide_on_flips(claim, localisation, text, f"feature {PUBLISHED_FEATURE} at layer 17", measure)


@on_tiers("cpu-random", "small-probe", "gpu")
def test_the_feature_follows_the_register(localisation, claim):
    def measure(runs, judge):
        grids = [run.measure_register(run.toggle_feature().feature) for run in runs]
        if (image_count := grids[0].shape[0]) < 2:
            finding = sl.Finding("inconclusive", f"the clusters have {image_count} image; 2 are needed", 2)
        else:
            excess = [grid.estimate_register_excess() for grid in grids]
            finding = judge("register's share minus image and finding's", excess, above=MIN_REGISTER_EXCESS)
        return grids, [run.toggle_feature().effect for run in runs], finding

    text = "That feature follows the question's register, not the image or the finding"
    decide_on_flips(claim, localisation, text, "a register gate", measure, kind="F")


@on_tiers("gpu")
def test_the_published_feature_is_shown(localisation, claim):
    """Its dictionary is not published, so in the selected one it may be inactive; the row then says no-op."""
    [run], text = localisation.runs, f"Feature {PUBLISHED_FEATURE}, toggled alone"
    if run.localise().sweep.cluster_count < (2 if run.stand_in else MIN_CLUSTERS):
        claim(text, kind="P")
        claim.not_testable(run.localise().sweep.reason)
    toggle, grid = run.toggle_feature(PUBLISHED_FEATURE), run.measure_register(PUBLISHED_FEATURE)
    claim(text, kind="P", published="a register gate that flips a yes or no", measured=f"{toggle}; {grid}")
    ids = [[record.id for record in t.effect.records] for t in (toggle, run.toggle_feature())]
    assert ids[0] == ids[1], "it must be scored on the same pairs as the top-ranked feature"


def decide_three_way_agreement(claim, localisation, get_recoveries):
    """All three edit only the answer position, after an image that a pair shares: the language side."""

    def measure(runs, judge):
        recoveries = get_recoveries(runs)
        sweeps, toggles = [run.localise().sweep for run in runs], [run.toggle_feature() for run in runs]
        depths = [1 if r.commit_layer is None else (r.commit_layer + 1) / len(r.effects) for r in recoveries]
        probe = sl.judge_seeds(depths, below=MIDDLE_DEPTH[1])
        finding = sl.judge_all(
            replace(probe, reason=f"the probe's commit depth: {probe.reason}"),
            judge_middle_layer(sweeps, judge),
            judge_toggles(toggles, judge),
            judge_agreement("feature", sweeps, [toggle.layer for toggle in toggles], judge),
        )
        measured = [
            f"probe: layers {[r.commit_layer for r in recoveries]} of {len(recoveries[0].effects)}",
            f"sweep: layers {[sweep.commit_layer for sweep in sweeps]} of {len(sweeps[0].to_first)}",
            f"feature: layer {toggles[0].layer}",
        ]
        return measured, [[r.effects[-1] for r in recoveries], [toggle.effect for toggle in toggles]], finding

    decide_on_flips(
        claim, localisation, THREE_WAY_CLAIM, "early layers; 16 of 34; 17 of 34", measure, kind="F"
    )


@on_tiers("small-probe")
def test_the_three_methods_agree_on_one_model(localisation, claim):
    decide_three_way_agreement(claim, localisation, lambda runs: [run.transplant() for run in runs])


@pytest.mark.parametrize(
    "paraphrase", [pytest.param("gpu", id="probe", marks=get_marks("gpu"))], indirect=True
)
@on_tiers("gpu")
def test_the_probe_and_the_deployed_model_agree(localisation, paraphrase, claim):
    """The probes run first, so that they are freed before the deployed model is loaded."""
    if not (recoveries := list(paraphrase.get_recoveries("augmented", "own").values())):
        claim(THREE_WAY_CLAIM)
        claim.not_testable("the augmented probes flip on too few clusters")
    decide_three_way_agreement(claim, localisation, lambda _: recoveries)


@on_tiers()
def test_the_last_layer_swaps_every_pair(localisation, claim):
    if not (sweeps := [sweep for run in localisation.runs if (sweep := run.localise().sweep).to_first]):
        claim.not_testable("no cluster flips")
    assert [sweep.reversed(-1).value for sweep in sweeps] == [1] * len(sweeps)


@on_tiers()
def test_the_figure_has_both_curves_by_layer(localisation):
    for run in localisation.runs:
        result, (figure, path) = run.localise(), run.plot_layers()
        assert path.stat().st_size > 10_000
        assert len(figure.axes) == 1 + bool(result.sweep.to_first)
        depth = len(result.lens.spreads[0].by_layer)
        assert all(list(axes.lines[0].get_xdata()) == list(range(depth)) for axes in figure.axes)


@on_tiers("cpu-random")
def test_the_records_are_as_pinned(localisation, pinned):
    assert localisation.runs[0].localise().sweep.to_first[5].records == pinned
