"""The lenses and the screening estimates equal what autograd gives on one plain forward pass at a time."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

import studylib as sl
from fixtures import planted
from fixtures.tiny import blank_sae, fill, tiny_dictionary, tiny_prompts, tiny_subject
from fixtures.tiny_vision import tiny_image, tiny_vision_subject
from studylib.methods.lens import ContrastLens, JacobianLens, LogitLens, lens_margins
from studylib.methods.screening import estimate_effects, screen
from tests.sanity import oracle, vision_oracle

cpu, thorough = pytest.mark.cpu, pytest.mark.thorough
PROMPTS = [sl.Prompt(text, ("n", "y"), 0) for text in ("abc", "abcde", "abc", "hg")]


@cache
def subject_of(name):
    family, _, variant = name.partition("-")
    subject = tiny_vision_subject(family, tiles=True) if variant == "image" else tiny_subject(family)
    if variant == "plain":
        subject.engine.get_fallback_reason = lambda: "the test says so"
    return subject


def traced(subject, prompt, reply=()):
    """The logits and each block's output, with their graph."""
    if prompt.image is None:
        inputs = {"input_ids": torch.tensor([oracle.tokens(subject.tokenizer, prompt)[0] + list(reply)])}
    else:
        inputs = vision_oracle.inputs(subject, prompt)
    states = []
    hooks = [b.register_forward_hook(lambda m, i, x: states.append(x)) for b in oracle.blocks(subject.model)]
    logits = subject.model(**inputs).logits[0]
    for hook in hooks:
        hook.remove()
    return logits, states


def case(name):
    pictured = [replace(p, image=tiny_image(i // 3)) for i, p in enumerate(PROMPTS)]
    subject = subject_of(name)
    yes, no = (subject.engine.tokenizer.tokenizer.convert_tokens_to_ids(token) for token in "yn")
    return subject, pictured if name.endswith("image") else PROMPTS, yes, no


def jacobian(subject, prompt, rows):
    _, states = traced(subject, prompt)
    total = states[-1][0, rows].sum(0)
    by_output = [torch.autograd.grad(value, states, retain_graph=True) for value in total]
    return torch.stack([torch.stack([g[0, rows].mean(0) for g in grads]) for grads in by_output], dim=1)


@pytest.mark.parametrize(
    ("name", "positions"),
    [
        pytest.param("gemma2", slice(2, -1), marks=cpu),
        pytest.param("gemma2", "last", marks=thorough),
        pytest.param("gpt2-plain", slice(2, -1), marks=thorough),
        pytest.param("gemma3-image", slice(36, -1), marks=thorough),
    ],
    ids=str,
)
def test_the_full_lens_is_autograds_jacobian(name, positions):
    subject, prompts, yes, no = case(name)
    prompts, rows = prompts[:2], slice(-1, None) if positions == "last" else positions
    lens = JacobianLens.fit(subject, prompts, positions=positions)
    expected = torch.stack([jacobian(subject, prompt, rows) for prompt in prompts]).mean(0)
    torch.testing.assert_close(lens.matrices, expected, atol=1e-4, rtol=1e-3)

    [found, baseline] = lens_margins(subject, prompts, [lens, LogitLens()], positive="y")
    inputs = {"input_ids": torch.tensor([[5]])}
    for layer, state in enumerate(traced(subject, prompts[1])[1]):
        for margins, h in ((found, expected[layer] @ state[0, -1]), (baseline, state[0, -1])):
            logits = vision_oracle.logits(subject, inputs, -1, lambda x, h=h: h[None])[0]
            assert margins[1, layer] == pytest.approx(float(logits[yes] - logits[no]), abs=1e-3)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("gemma2", marks=cpu),
        *(pytest.param(n, marks=thorough) for n in ("llama", "gpt2-plain", "gemma3-image", "idefics3-image")),
    ],
)
def test_the_cheap_lens_is_the_mean_gradient_on_the_centred_state(name):
    subject, prompts, yes, no = case(name)
    gradients, states = [], []
    for prompt in prompts:
        logits, outputs = traced(subject, prompt)
        gradients.append(torch.cat(torch.autograd.grad(logits[-1, yes] - logits[-1, no], outputs))[:, -1])
        states.append(torch.cat(outputs)[:, -1].detach())
    mean, states = torch.stack(gradients).mean(0), torch.stack(states)
    with torch.inference_mode():
        lens = ContrastLens.fit(subject, prompts, positive="y")
    torch.testing.assert_close(lens.gradients, mean, atol=1e-4, rtol=1e-3)
    expected = ((states - states.mean(0)) * mean).sum(-1).numpy()
    assert lens_margins(subject, prompts, [lens], positive="y")[0] == pytest.approx(expected, abs=1e-3)
    assert all(weight.grad is None for weight in subject.model.parameters())


@thorough
def test_gradients_in_bfloat16_point_the_same_way():
    rounded = tiny_subject("gemma2")
    rounded.model.bfloat16()
    found, exact = (ContrastLens.fit(s, PROMPTS, positive="y") for s in (rounded, subject_of("gemma2")))
    assert torch.cosine_similarity(found.gradients, exact.gradients).min() > 0.99


@cpu
def test_a_lens_is_saved_and_loaded_and_misuse_is_named(tmp_path):
    subject, path = subject_of("gemma2"), tmp_path / "lens.safetensors"
    lens = JacobianLens(torch.randn(4, 32, 32), "last", "a model")
    lens.save(path)
    loaded = JacobianLens.load(path)
    assert torch.equal(loaded.matrices, lens.matrices)
    assert (loaded.positions, loaded.model) == ("last", "a model")
    (tmp_path / "notes").write_text("no lens")
    with pytest.raises(ValueError, match="is not a lens"):
        JacobianLens.load(tmp_path / "notes")
    with pytest.raises(ValueError, match="has 3 layers of width 32"):
        lens_margins(subject, PROMPTS, [replace(lens, matrices=lens.matrices[1:])], positive="y")
    with pytest.raises(ValueError, match="no token at the positions"):
        JacobianLens.fit(subject, PROMPTS, positions=slice(16, -1))
    with pytest.raises(ValueError, match="begin with the same token"):
        lens_margins(subject, [sl.Prompt("a", ("cat", "car"), 0)], [LogitLens()], positive="cat")


def first_order(subject, sae, prompt):
    """For every feature, through the SAE's own decoder and over the whole of each choice."""
    ids, choices = oracle.tokens(subject.tokenizer, prompt)
    scores, shifts = [], []
    for choice in choices:
        logits, states = traced(subject, prompt, choice[:-1])
        scores.append(logits[len(ids) - 1 :].log_softmax(-1)[range(len(choice)), choice].sum())
        gradient = torch.autograd.grad(scores[-1], states[1])[0][0, 1:]
        activations = sae.encode(states[1][0, 1:]).detach().requires_grad_()
        [slope] = torch.autograd.grad(sae.decode(activations), activations, gradient)
        shifts.append(-(slope * activations.detach()).sum(0))
    rival = max((i for i in range(len(choices)) if i != prompt.answer), key=lambda i: scores[i].item())
    return shifts[prompt.answer] - shifts[rival]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        pytest.param("gemma2", None, marks=cpu),
        pytest.param("gpt2-plain", None, marks=thorough),
        pytest.param("llama", {"architecture": "topk", "k": 4}, marks=thorough),
        pytest.param("llama", {"normalize_activations": "constant_norm_rescale"}, marks=thorough),
    ],
    ids=str,
)
def test_estimates_are_the_first_order_change_of_the_margin(name, settings):
    subject, prompts = subject_of(name), tiny_prompts(7)
    sae = tiny_dictionary(subject).sae if settings is None else fill(blank_sae(32, 128, 1, **settings))
    estimates = estimate_effects(subject, sl.Dictionary(sae), prompts)
    found = np.zeros(128)
    found[[e.feature for e in estimates]] = [e.estimated_shift for e in estimates]
    expected = torch.stack([first_order(subject, sae, prompt) for prompt in prompts]).mean(0)
    assert found == pytest.approx(expected.numpy(), abs=1e-4)
    assert estimates[0].feature == expected.abs().argmax()
    assert settings or 127 not in [e.feature for e in estimates], "that feature never fires"


@cpu
def test_screening_finds_the_planted_cause_and_only_measurements_have_verdicts():
    subject, dictionary = planted.planted_subject(), planted.planted_dictionary()
    lies = planted.planted_prompts(24)[1::2]  # on false items, so that all margins move alike
    result = screen(subject, dictionary, lies, top=1, held_out=planted.planted_prompts(12, start=100))
    assert list(result.effects) == [planted.CAUSE]
    assert result.effects[planted.CAUSE].verdict == "effect"
    assert result.effects[planted.CAUSE].records[0].id == "lie-100"
    assert result.estimates[0].estimated_shift == pytest.approx(result.shifts[planted.CAUSE], rel=0.2)
    assert {e.feature for e in result.estimates} & {planted.DECOY, planted.SILENT} == {planted.DECOY}
    assert not hasattr(result.estimates[0], "verdict")
    assert "estimated shift" in repr(result)
    dictionary.sae.threshold.data.fill_(1e9)
    with pytest.raises(ValueError, match="No feature fires"):
        screen(subject, dictionary, lies)
