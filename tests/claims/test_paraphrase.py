"""The paraphrase paper's findings on its probe. One trained probe is one observation."""

import csv
import subprocess
import sys
from statistics import fmean, pstdev

import pytest
import torch

import studylib as sl
from fixtures.paraphrase.figure import write_figure
from fixtures.paraphrase.judging import (
    CHANCE,
    claim_transplant,
    judge_layers,
    judge_order,
    judge_shares,
    name_finding,
    require_learned_task,
)
from fixtures.paraphrase.plugin import on_tiers
from fixtures.paraphrase.regimes import REGIMES
from fixtures.paraphrase.study import FLIP_REGIMES
from studylib.evidence.seeds import compute_dominance
from studylib.prompts.wordings import WORDINGS

# The thresholds that stand for the paper's words.
LARGE_FACTOR = 5
MAXIMAL_DELTA = -0.9
NEAR_ONE = 0.8  # net recovery
MAJORITY = 0.5  # net recovery
UNCHANGED = 0.1  # share of answers
MAX_RECOVERY_GAP = 0.2  # between natural and injected flips, as a mean over half of the layers
WEAK_GROUNDING = 0.3  # accuracy owed to the image; the paper's best probe is 0.253 above chance

MIN_SEEDS = 4  # the fewest at which the exact test of Cliff's delta can reach p <= 0.05


@pytest.fixture
def claim(claim, paraphrase):
    claim.materials = paraphrase.experiment.image_source
    return claim


def format_regimes(seeds, statistic, scale=100, digits=1):
    """Each regime's mean and SD over seeds, never without its accuracy: a constant answer cannot flip."""
    accuracy = seeds.means("accuracy")
    return "; ".join(
        f"{regime} {scale * fmean(values):.{digits}f} ± {scale * pstdev(values):.{digits}f} "
        f"(accuracy {accuracy[regime]:.1%})"
        for regime, values in seeds.values(statistic).items()
    )


@on_tiers()
def test_the_features_are_identical_across_a_cluster(paraphrase, claim):
    experiment, size = paraphrase.experiment, len(WORDINGS)
    clusters = [experiment.prompts[:size], experiment.prompts[-size:]]
    first, last = (
        experiment.processor([f"<image>{p.text}" for p in prompts], [p.image for p in prompts]).pixel_values
        for prompts in clusters
    )
    difference = float((first - first[0]).abs().max())
    claim(
        "The frozen encoder's features are identical across a cluster",
        kind="D",
        published="identical",
        measured=f"the encoder reads no text; largest difference {difference:g} over {size} wordings",
    )
    assert difference == 0
    assert not torch.equal(first, last)


@on_tiers(easy=True)
def test_the_regimes_are_ordered_by_flip_rate(paraphrase, claim):
    seeds = paraphrase.get_regimes()
    per_pair = ", ".join(f"{100 * mean:.1f}" for mean in seeds.means("pair_flips").values())
    claim(
        "Flip %: augmented < canonical < adversarial",
        kind="F, P",
        published="4.8 ± 1.1, 67.1 ± 10.7, 88.4 ± 1.5 (accuracy 75.3%, 66.8%, 58.1%)",
        measured=f"{format_regimes(seeds, 'flips')}; per pair {per_pair}",
    )
    require_learned_task(claim, paraphrase)
    claim.decide(judge_order(seeds, "flips"))


@on_tiers(easy=True)
def test_the_regimes_are_ordered_by_spread_ratio(paraphrase, claim):
    seeds = paraphrase.get_regimes()
    claim(
        "Spread ratio: augmented < canonical < adversarial",
        kind="F, P",
        published="0.023, 0.498, 1.362",
        measured=format_regimes(seeds, "spread_ratio", scale=1, digits=3),
    )
    require_learned_task(claim, paraphrase)
    claim.decide(judge_order(seeds, "spread_ratio"))


@on_tiers(easy=True)
def test_coverage_cuts_flips_by_a_large_factor(paraphrase, claim):
    seeds = paraphrase.get_regimes()
    augmented, canonical, _ = seeds.means("flips").values()
    factor = f"{canonical / augmented:.1f}" if augmented else "no augmented probe flips"
    measured = f"{factor} ({canonical:.1%} against {augmented:.1%})"
    claim("Coverage cuts flips by a large factor", kind="F, P", published=14, measured=measured)
    require_learned_task(claim, paraphrase)
    claim.decide(judge_order(seeds, "flips", REGIMES[:2], LARGE_FACTOR))


@on_tiers()
@pytest.mark.parametrize("canonical", [True, False], ids=["as-published", "withheld-only"])
def test_coverage_helps_on_withheld_wording(paraphrase, claim, canonical):
    seeds = paraphrase.get_withheld(canonical=canonical)
    claim(
        f"Coverage helps on withheld wording, {'with' if canonical else 'without'} the canonical question",
        kind="F, P" if canonical else "F",
        published="26.6 against 65.9" if canonical else None,
        measured=format_regimes(seeds, "flips"),
    )
    require_learned_task(claim, paraphrase)
    claim.decide(judge_order(seeds, "flips", ("half", "canonical")))


@on_tiers(easy=True)
@pytest.mark.parametrize("statistic", ["spread_ratio", "flips"])
def test_cliffs_delta_is_maximal(paraphrase, claim, statistic):
    seeds = paraphrase.get_regimes()
    values = seeds.values(statistic)
    deltas = {other: seeds.delta(statistic, "augmented", other) for other in REGIMES[1:]}
    name = "flip rate" if statistic == "flips" else "spread ratio"
    claim(
        f"Cliff's delta of the {name}, augmented against each other regime",
        published="-1.00" + ", from the rates by seed" * (statistic == "flips"),
        measured={other: f"{delta.value:.2f} (p = {delta.p:.2g})" for other, delta in deltas.items()},
    )
    require_learned_task(claim, paraphrase)
    findings = [
        name_finding(
            other, sl.judge_seeds(compute_dominance(values["augmented"], values[other]), below=MAXIMAL_DELTA)
        )
        for other in deltas
    ]
    if len(values["augmented"]) < MIN_SEEDS:  # complete separation has no variance, however few the seeds
        findings = [sl.Finding("inconclusive", f"the exact test needs {MIN_SEEDS} seeds", MIN_SEEDS)]
    claim.decide(sl.judge_all(*findings))


@on_tiers(easy=True)
def test_the_probe_grounds_only_weakly(paraphrase, claim):
    """Without the image, accuracy is exactly chance, as each finding has as many yes as no."""
    accuracy = paraphrase.get_regimes().values("accuracy")
    claim(
        "The probe grounds only weakly: accuracy with the image, against 50% without it",
        kind="D" if paraphrase.experiment.label_noise else "F",  # the noise was chosen for this accuracy
        published="75.3%, 66.8%, 58.1% with it; no gap given",
        measured={regime: f"{fmean(values):.1%}" for regime, values in accuracy.items()},
    )
    require_learned_task(claim, paraphrase)
    if not paraphrase.experiment.label_noise:
        best = max(accuracy.values(), key=fmean)
        claim.decide(sl.judge_seeds([value - CHANCE for value in best], above=0, below=WEAK_GROUNDING))


@on_tiers()
def test_a_transplant_restores_injected_flips_early(paraphrase, claim):
    text = "A rank-1 transplant at the answer position restores the answer across the early layers"
    regimes = {"injected": FLIP_REGIMES["injected"]}
    net = claim_transplant(claim, paraphrase, text, "net recovery near 1.0", "own", regimes=regimes)
    claim.decide(judge_layers(paraphrase, net, early=True, above=NEAR_ONE))


@on_tiers()
def test_a_random_direction_leaves_the_answer(paraphrase, claim):
    text = "A random step of the transplant's length leaves the answer unchanged"
    shares = claim_transplant(claim, paraphrase, text, "unchanged", "own", "random")
    claim.decide(judge_layers(paraphrase, shares, below=UNCHANGED))


@on_tiers()
def test_a_cluster_that_does_not_flip_keeps_its_answer(paraphrase, claim):
    """In the augmented probes, as the adversarial ones may flip on nearly every cluster."""
    text = "The same transplant in a cluster that does not flip leaves the answer unchanged"
    regimes = {"augmented": "augmented"}
    shares = claim_transplant(claim, paraphrase, text, "unchanged", "stable", "disturbed", regimes)
    claim.decide(judge_layers(paraphrase, shares, below=UNCHANGED))


@on_tiers()
def test_natural_flips_behave_like_injected_ones(paraphrase, claim):
    text = "Natural flips behave like the injected ones"
    net = claim_transplant(claim, paraphrase, text, "the same behaviour", "own")
    layers, findings = list(zip(net["natural"], net["injected"], strict=True)), []
    for name, half in ("early", layers[: len(layers) // 2]), ("late", layers[len(layers) // 2 :]):
        seeds = set.intersection(*(set(by_seed) for layer in half for by_seed in layer))
        gaps = [fmean(natural[seed] - injected[seed] for natural, injected in half) for seed in seeds]
        limits = {"above": -MAX_RECOVERY_GAP, "below": MAX_RECOVERY_GAP}
        findings.append(judge_shares(paraphrase, f"natural minus injected, {name} layers", gaps, **limits))
    claim.decide(sl.judge_all(*findings))


@on_tiers()
@pytest.mark.parametrize("kind", FLIP_REGIMES)
def test_one_fitted_direction_restores_flips_early(paraphrase, claim, kind):
    """After the last block one direction is enough by construction, so only the early layers test rank."""
    text = f"One direction, fitted on other images, restores most {kind} flips across the early layers"
    net = claim_transplant(claim, paraphrase, text, None, "fitted", regimes={kind: FLIP_REGIMES[kind]})
    claim.decide(judge_layers(paraphrase, net, early=True, above=MAJORITY))


@on_tiers()
def test_a_full_swap_after_the_last_block_restores_every_answer(paraphrase):
    last = [
        recovery.effects[-1]
        for regime in FLIP_REGIMES.values()
        for recovery in paraphrase.get_recoveries(regime, "own").values()
    ]
    if not last:
        pytest.skip("No probe has enough flipped clusters.")
    assert all(effect.ungated.conversion.hits == len(effect.records) for effect in last)


@on_tiers()
def test_the_figure_and_the_standalone_script(paraphrase, claim):
    image, table = write_figure(paraphrase)
    script = [sys.executable, "-I", "-S", paraphrase.study.dir / "recompute.py"]
    run = subprocess.run(script, capture_output=True, text=True)
    prefix = f"ok        paraphrase/{paraphrase.name}/"
    text = "A standard-library script recomputes every headline of the probe study"
    claim(text, measured=f"{run.stdout.count(prefix)} summaries recomputed; {image.name}")
    assert run.returncode == 0, run.stdout
    assert f"{prefix}regimes:" in run.stdout
    with table.open() as file:
        flips = [float(row["value"]) for row in csv.DictReader(file) if row["statistic"] == "flips"]
    assert flips == [value for seeds in paraphrase.get_regimes().values("flips").values() for value in seeds]
    assert image.read_bytes().startswith(b"\x89PNG")


@on_tiers("cpu")
@pytest.mark.pinned_tolerance(1e-2)  # features are rounded to float16, and then standardised
def test_the_seeded_probe_is_as_pinned(paraphrase, pinned):
    """Before training: trained weights differ between processors."""
    experiment = paraphrase.experiment
    probe, prompts = (
        sl.Subject(experiment.create_untrained_probe(seed=0), experiment.processor),
        experiment.prompts,
    )
    donors, targets = prompts[:: len(WORDINGS)], prompts[30 :: len(WORDINGS)]
    assert probe.measure(sl.patch(0, donors), targets, controls=2).records == pinned
