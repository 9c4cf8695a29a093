"""The transplant, against plain hooks and a planted direction."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import studylib as sl
from fixtures.localisation.planted import Plant, planted_clusters
from fixtures.tiny import tiny_subject
from studylib.evidence.clusters import Clusters
from studylib.methods.transplant import fit_directions, pairs_of, transplant
from studylib.plugin.study import Study

pytestmark = pytest.mark.cpu


@pytest.fixture(scope="module")
def subject():
    return tiny_subject("gemma3_text")


@pytest.fixture(scope="module")
def pairs(subject):
    """Of a text model, and with the choices in either order."""
    prompts = [
        sl.Prompt(f"{topic} {wording}", ("y", "n")[:: 1 - 2 * (i % 2)], i % 2, cluster=topic)
        for topic in ("ab", "cd", "ef", "gh", "ij", "kl", "mn", "op")
        for i, wording in enumerate(("is", "any", "see", "what of", "show", "find"))
    ]
    clusters = Clusters.of(subject.score(prompts), positive="y").clusters
    flipped = pairs_of((cluster for cluster in clusters if cluster.flipped), prompts)
    assert len(flipped) >= 3
    return flipped


@torch.no_grad()
def hooked(subject, prompt, layer, change):
    """The margin, with `change` applied in place to the last position's state."""
    [tokens] = subject.encode([prompt])

    def hook(module, inputs, output):
        change(output[0, -1])

    handle = subject.model.model.layers[layer].register_forward_hook(hook)
    logits = subject.model(torch.tensor([tokens.ids])).logits[0, -1]
    handle.remove()
    return float(logits[tokens.choices[prompt.answer][0]] - logits[tokens.choices[1 - prompt.answer][0]])


@pytest.mark.parametrize("fitted", [False, True])
def test_it_equals_a_rank_1_step_under_plain_hooks(subject, pairs, fitted):
    directions = fit_directions(subject, pairs) if fitted else None
    recovery = transplant(subject, pairs, directions=directions, controls=0)
    for layer, effect in enumerate(recovery.effects):
        for pair, record in zip(pairs, effect.records, strict=True):
            states = []
            for prompt in pair:
                hooked(subject, prompt, layer, lambda x, states=states: states.append(x.clone()))
            gap = states[0] - states[1]
            unit = directions[layer] if fitted else gap / gap.norm()
            step = (gap @ unit) * unit
            expected = hooked(subject, pair[1], layer, lambda x, step=step: x.add_(step))
            assert record.clean_margin < 0
            assert (record.edited_margin, record.size) == pytest.approx(
                (expected, float(step.norm())), abs=1e-4
            )


def test_each_random_step_has_the_length_of_the_real_one(subject, pairs):
    """Read where the last block's output enters the final norm."""
    seen = []
    directions = fit_directions(subject, pairs)
    clean = subject.last_states([pairs[0][1]], subject.layers - 1)
    edit = sl.patch(subject.layers - 1, [pairs[0][0]], direction=directions[-1])
    handle = subject.model.model.norm.register_forward_pre_hook(lambda _, x: seen.append(x[0].flatten(0, -2)))
    [record] = subject.measure(edit, [pairs[0][1]], controls=5).records
    handle.remove()
    steps = torch.cat(seen) - clean
    assert ((steps.norm(dim=-1) - record.size).abs() < 1e-4).sum() == 1 + 5


def test_net_recovery_subtracts_the_controls_and_is_recomputed(subject, pairs, tmp_path):
    recovery = Study(tmp_path).keep("recovery", lambda: transplant(subject, pairs))
    records = recovery.effects[-1].records
    chance = sum(r.control_choices.count(r.answer) for r in records) / (20 * len(records))
    assert chance > 0
    assert (recovery.restored[-1], recovery.net[-1]) == (1, pytest.approx(1 - chance))
    assert recovery.disturbed == [None] * subject.layers
    assert (len(pairs) < 10, max(recovery.net) >= 0.3, recovery.commit_layer) == (True, True, None)
    assert subprocess.run([sys.executable, "-I", "-S", tmp_path / "recompute.py"]).returncode == 0


def test_the_audits_pairs_find_a_planted_layer(tmp_path):
    plant, prompts = Plant(), planted_clusters(48)
    subject = plant.subject()
    pairs = sl.flipped_pairs(sl.audit(subject, prompts), prompts)
    assert Study(tmp_path).keep("recovery", lambda: transplant(subject, pairs)).commit_layer == plant.layer
    assert subprocess.run([sys.executable, "-I", "-S", tmp_path / "recompute.py"]).returncode == 0


def test_a_transplant_that_changes_nothing_has_no_recovery(subject, pairs):
    recovery = transplant(subject, [(target, target) for _, target in pairs], controls=1)
    assert recovery.net == [None] * subject.layers
    assert recovery.commit_layer is None
    with pytest.raises(ValueError, match="at least one pair"):
        transplant(subject, [])


def test_a_planted_direction_is_found_though_its_signs_cancel():
    generator = torch.Generator().manual_seed(0)
    planted, targets = torch.eye(8)[[2, 5]], 10 * torch.randn(40, 2, 8, generator=generator)
    signs = torch.tensor([1.0, -1.0]).repeat(20)[:, None, None]
    donors = targets + signs * planted + 0.1 * torch.randn(40, 2, 8, generator=generator)
    states = SimpleNamespace(layers=2, last_states=lambda side, _: torch.stack(side))
    found = fit_directions(states, list(zip(donors, targets, strict=True)))
    assert ((found * planted).sum(-1).abs() > 0.99).all()
