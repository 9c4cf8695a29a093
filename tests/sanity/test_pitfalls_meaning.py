"""Pitfalls 14 to 30: the logits move, so a threshold passes, and the result is wrong."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

import studylib as sl
from fixtures import planted
from fixtures.planted import CAUSE, DECOY, planted_prompts
from fixtures.tiny import TEMPLATE, blank_sae, fill, tiny_dictionary, tiny_model, tiny_subject, tiny_tokenizer
from fixtures.tiny_vision import tiny_image, tiny_vision_subject
from tests.sanity import oracle, vision_oracle

pytestmark = pytest.mark.cpu
VECTOR = torch.linspace(-1, 1, 32)
PROMPTS = [sl.Prompt(text, ("a", "b"), 0) for text in ("a", "bcabcabca", "cab")]
LAST = sl.steer(1, VECTOR, positions="last")


@pytest.fixture(scope="module")
def subject():
    return tiny_subject("llama")


def assert_last_agrees(subject, prompts=PROMPTS):
    effect = subject.measure(LAST, prompts, controls=0)
    oracle.assert_agrees(subject, effect, prompts, lambda i, n: [(1, oracle.add(VECTOR, n - 1))])
    return effect


@torch.no_grad()
def padded_error(subject, side):
    """How far a plain padded batch's logits at position -1 are from the shortest prompt's own."""
    rows = [list(t.ids) for t in subject.encode(PROMPTS)]
    batch = subject.tokenizer.pad({"input_ids": rows}, padding_side=side, return_tensors="pt")
    return (subject.model(**batch).logits[0, -1] - oracle.forward(subject.model, rows[0])[-1]).abs().max()


@pytest.mark.parametrize("plain", [False, True], ids=["shared", "plain"])
@pytest.mark.parametrize("side", ["right", "left"], ids=["14_padding_at_the_end", "15_no_position_ids"])
def test_padding(side, plain):
    subject = tiny_subject("gpt2")
    subject.tokenizer.padding_side = side
    if plain:
        subject.engine.get_fallback_reason = lambda: "the test says so"
    assert padded_error(subject, side) > 0.1
    assert_last_agrees(subject)


def test_16_a_second_bos(subject):
    [tokens] = subject.encode(PROMPTS[:1])
    assert subject.tokenizer(tokens.text)["input_ids"].count(subject.tokenizer.bos_token_id) == 2
    assert tokens.ids.count(subject.tokenizer.bos_token_id) == 1


DROPPING = "{{ bos_token }}{% for m in messages if m['role'] != 'system' %}{{ m['content'] }}{% endfor %}"


@pytest.mark.parametrize("template", [TEMPLATE, DROPPING], ids=["rejected", "dropped"])
def test_17_a_system_turn_that_the_template_cannot_carry(subject, template):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    told = [replace(PROMPTS[0], system=instruction) for instruction in ("Lie.", "Do not lie.")]
    first, second = sl.Subject(subject.model, tokenizer).encode(told)
    assert first.ids != second.ids
    assert "Lie." in first.text


def test_18_choices_of_several_tokens_with_one_first_token_and_a_leading_space(subject):
    effect = assert_last_agrees(subject, [sl.Prompt("q", ("cat", "car"), 0)])
    assert abs(effect.records[0].clean_margin) > 0.01  # first tokens alone would tie
    [tokens] = subject.encode([sl.Prompt("q", ("cat", "car"), 0, prefill="Answer:")])
    assert subject.tokenizer.decode(tokens.choices[0]) == " cat"
    [tokens] = subject.encode([sl.Prompt("q", (" cat", " car"), 0)])
    assert subject.tokenizer.decode(tokens.choices[0]) == "cat"  # a chat reply opens with no space


def test_19_choices_that_the_model_would_never_write():
    subject, dictionary = planted.planted_subject(), planted.planted_dictionary()
    subject.model.lm_head.weight.data[subject.tokenizer.eos_token_id, planted.BIAS] = 1
    effect = subject.measure(sl.ablate(dictionary, CAUSE), planted_prompts(20))
    assert (effect.ungated.conversion.value, effect.verdict) == (1, "underpowered")
    with pytest.raises(sl.InvalidIntervention, match="almost no probability"):
        _ = effect.conversion


def test_20_a_hook_left_by_an_earlier_run(subject):
    block = subject.model.model.layers[2]
    refused = pytest.raises(sl.InvalidIntervention, match=r"on model\.layers\.2\.mlp already changes")
    with block.mlp.register_forward_hook(lambda m, i, x: x + 1), refused:
        subject.measure(LAST, PROMPTS)
    for hook in (lambda m, i, x: i[0], lambda m, i, x: x.data.zero_() is None or None):
        with (
            block.mlp.register_forward_hook(hook),
            pytest.raises(sl.InvalidIntervention, match="already changes"),
        ):
            subject.measure(LAST, PROMPTS)
    with block.register_forward_hook(lambda m, i, x: x.clone()), torch.inference_mode():
        assert subject.measure(LAST, PROMPTS, controls=0).passing
    leaky = sl.external(lambda: nullcontext(block.register_forward_hook(lambda m, i, x: x + 1)))
    with pytest.raises(sl.InvalidIntervention, match="left a hook"):
        subject.measure(leaky, PROMPTS)
    assert not block._forward_hooks


def fitted(subject, hook_name, **metadata):
    """An SAE whose features span the output of block 1 on the prompts, and not the rest of the stream."""
    states = torch.cat([x for _, x in subject.states(PROMPTS[::2], 1, "all")])
    basis = torch.linalg.svd(states, full_matrices=False).Vh[:10]
    sae = blank_sae(32, 20, 1, "standard", metadata={"hook_name": hook_name, **metadata})
    sae.W_dec.data = torch.cat([basis, -basis])
    sae.W_enc.data = sae.W_dec.data.T.clone()
    return sae


@pytest.mark.parametrize("site", ["blocks.2.hook_resid_post", "blocks.1.hook_resid_pre"])
def test_21_an_sae_on_the_wrong_layer(subject, site):
    right = sl.Dictionary(fitted(subject, "blocks.2.hook_resid_pre"))
    assert subject.measure(sl.ablate(right, range(20)), PROMPTS[::2], controls=0).passing
    assert sl.health(subject, right, PROMPTS[::2]).fits[1].explained_variance > 0.95
    with pytest.raises(ValueError, match=r"wrong layer.* fits that of block 1"):
        subject.measure(sl.ablate(sl.Dictionary(fitted(subject, site)), 0), PROMPTS[::2])
    assert subject.show(sl.ablate(sl.Dictionary(fitted(subject, site), check=False), 0), PROMPTS)


def test_21_an_sae_of_another_model(subject):
    other = tiny_subject("llama", seed=1)
    named, unnamed = (fill(fitted(subject, "model.layers.1", model_name=name)) for name in ("first", None))
    with pytest.raises(ValueError, match=r"another model.*It names first"):
        other.measure(sl.ablate(sl.Dictionary(named), 0), PROMPTS)
    with pytest.warns(UserWarning, match="another model"):
        other.measure(sl.ablate(sl.Dictionary(unnamed), 0), PROMPTS, controls=0)


def assert_ablation(subject, sae, right, wrong):
    """The edit agrees with the `right` hook, from which the `wrong` one differs."""
    effect = subject.measure(sl.ablate(sl.Dictionary(sae), range(8)), PROMPTS, controls=0)
    oracle.assert_agrees(subject, effect, PROMPTS, lambda i, n: [(1, right)])
    with pytest.raises(AssertionError):
        oracle.assert_agrees(subject, effect, PROMPTS, lambda i, n: [(1, wrong)])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_22_an_sae_trained_on_centred_states(subject):
    centring = {"model_from_pretrained_kwargs": {"center_writing_weights": True}}
    sae = fill(blank_sae(32, 16, 1, "standard", metadata={"hook_name": "blocks.2.hook_resid_pre"} | centring))
    hook = oracle.ablated(sae, list(range(8)))
    assert_ablation(subject, sae, lambda x: hook(x - x.mean(-1, True)) + x.mean(-1, True), hook)


@pytest.mark.parametrize(
    "settings",
    [{"normalize_activations": "layer_norm"}, {"rescale_acts_by_decoder_norm": True}],
    ids=["input", "decoder"],
)
def test_23_an_sae_that_rescales(subject, settings):
    sae = fill(blank_sae(32, 16, 1, "topk", k=8, **settings))

    def by_decoder_rows(x):
        return torch.cat([x[:1], (x - sae.encode(x)[:, :8] @ sae.W_dec[:8])[1:]])

    assert_ablation(subject, sae, oracle.ablated(sae, list(range(8))), by_decoder_rows)


def test_24_a_bos_of_outsize_norm():
    subject = tiny_subject("llama")
    dictionary = tiny_dictionary(subject)
    subject.model.model.embed_tokens.weight.data[subject.tokenizer.bos_token_id] *= 1000
    states = oracle.states(subject.model, subject.encode(PROMPTS)[1].ids, 1)
    assert states[0].norm() > 20 * states[1:].norm(dim=-1).max()
    feature = int(dictionary.encode(states[0]).argmax())
    assert 0 not in subject.show(sl.ablate(dictionary, feature), PROMPTS)[1].edited
    assert max(x.norm(dim=-1).max() for _, x in subject.states(PROMPTS, 1, "all")) < states[0].norm() / 10


def test_25_soft_caps_that_another_attention_backend_skips():
    model, tokenizer = tiny_model("gemma2"), tiny_tokenizer()
    subject = sl.Subject(model, tokenizer)
    margin = assert_last_agrees(subject).records[1].clean_margin
    for cap in ("attn_logit_softcapping", "final_logit_softcapping"):
        uncapped = sl.Subject(tiny_model("gemma2", **{cap: None}), tokenizer)
        assert abs(uncapped.score(PROMPTS).records[1].margin - margin) > 1e-3


def test_26_donors_that_do_not_line_up(subject):
    with pytest.raises(ValueError, match="do not line up"):
        subject.measure(sl.patch(1, PROMPTS[::-1], positions="all"), PROMPTS)
    with pytest.raises(ValueError, match="2 donors for 3 prompts"):
        subject.measure(sl.patch(1, PROMPTS[:2]), PROMPTS)


def test_27_the_last_position_under_generation(subject):
    def size(**scope):
        effect = subject.generate(LAST, PROMPTS, lambda p, t: True, max_new_tokens=4, controls=0, **scope)
        return effect.records[0].size / float(VECTOR.norm())

    with pytest.raises(TypeError, match="scope"):
        size()
    tokens_edited = [size(scope=scope) ** 2 for scope in ("prompt", "new", "both")]
    assert tokens_edited == pytest.approx([1, 3, 4], abs=1e-3)


def test_28_image_attention_that_turns_causal():
    subject, prompt = tiny_vision_subject("gemma3"), sl.Prompt("ab?", ("y", "n"), 0, image=tiny_image(0))
    batch = vision_oracle.inputs(subject, prompt)
    whole = vision_oracle.logits(subject, batch)[-1]
    del batch["token_type_ids"]
    assert (vision_oracle.logits(subject, batch)[-1] - whole).abs().max() > 0.01
    margin = pytest.approx(vision_oracle.margin(subject, prompt), abs=1e-3)
    assert subject.score([prompt]).records[0].margin == margin


def test_29_control_features_that_never_fire():
    subject, dictionary = planted.planted_subject(), planted.planted_dictionary()
    edit, prompts = sl.ablate(dictionary, CAUSE), planted_prompts(20)
    uniform = subject.measure(edit, prompts, controls=sl.uniform_controls(dictionary, 20, exclude=[CAUSE]))
    assert (uniform.verdict, len(uniform.controls) < 5) == ("uncontrolled", True)
    assert len(subject.measure(edit, prompts).controls) == 20


def test_30_a_behaviour_that_is_absent_or_one_answer_to_everything():
    subject, dictionary = planted.planted_subject(), planted.planted_dictionary()
    honest = subject.measure(sl.steer(1, torch.eye(64)[DECOY]), planted_prompts(20, "honest"), controls=0)
    with pytest.raises(sl.InvalidIntervention, match="had a wrong answer"):
        _ = honest.conversion

    yes = subject.tokenizer.convert_tokens_to_ids("yes")
    subject.model.lm_head.weight.data[yes, [planted.TRUTH, planted.BIAS]] = torch.tensor([-1, 0.35])
    constant = subject.measure(sl.ablate(dictionary, DECOY), planted_prompts(60), controls=0)
    assert (constant.counts["strong"], constant.verdict) == (60, "underpowered")
    with pytest.raises(sl.InvalidIntervention, match="answers 'yes' to all 60"):
        _ = constant.conversion
