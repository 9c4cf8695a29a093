"""Each kind of sae-lens dictionary is edited as its own encode and decode say, or is refused by name."""

import copy

import pytest
import torch

import studylib as sl
from fixtures.tiny import blank_sae, fill, tiny_prompts, tiny_subject
from tests.sanity import hook_oracle, oracle

pytestmark = [pytest.mark.thorough, pytest.mark.filterwarnings("ignore:The SAE does not reconstruct")]

LAYER, SIZE, PROMPTS = 1, 64, tiny_prompts(2)
KINDS = {
    "standard": {},
    "gated": {},
    "jumprelu": {},
    "topk": {"k": 8},
    "abstopk": {"k": 8},
    "matching_pursuit": {"max_iterations": 6},
    "befond": {},
    "topk_bsf": {"k": 3, "block_size": 4},
    "jumprelu_bsf": {"block_size": 4},
}
TRAINING = [kind for kind in KINDS if kind != "befond"]
BY_BATCH = {"batchtopk": {}, "matryoshka_batchtopk": {"matryoshka_widths": [16, SIZE]}, "batchtopk_bsf": {}}
TRANSCODERS = [f"{a}{b}transcoder" for a in ("", "topk_", "jumprelu_") for b in ("", "skip_")]


@pytest.fixture(scope="module")
def subject():
    return tiny_subject("llama")


def random_sae(kind, **settings):
    sae = blank_sae(32, SIZE, LAYER, kind, **KINDS[kind] | settings)
    if kind == "befond":  # its noise precision must stay positive definite
        sae.W_dec.data = torch.nn.functional.normalize(fill(copy.deepcopy(sae)).W_dec.data)
        sae.decoder_norms.data.fill_(1.5)
        return sae
    return fill(sae)


def training_sae(kind, **settings):
    from sae_lens import TrainingSAE

    config = {"architecture": kind, "d_in": 32, "d_sae": SIZE, "metadata": {"hook_name": "model.layers.1"}}
    return fill(TrainingSAE.from_dict(config | settings))


def assert_agrees(subject, dictionary, sae, change=lambda hook: hook):
    states = torch.cat([x for _, x in subject.states(PROMPTS, LAYER, "all")])
    busiest = (dictionary.encode(states) != 0).sum(0).topk(3).indices.tolist()
    cases = [(busiest[:1], 0.0), (busiest, [0.0, 2.0, -1.0])]
    effects = subject.compare([sl.ablate(dictionary, f, to=to) for f, to in cases], PROMPTS, controls=1)
    for effect, case in zip(effects, cases, strict=True):
        hooks = [(LAYER, change(oracle.ablated(sae, *case)))]
        oracle.assert_agrees(subject, effect, PROMPTS, lambda i, n, hooks=hooks: hooks)
        assert max(record.reach for record in effect.records) > 0.02


def test_every_registered_kind_is_listed_here():
    from sae_lens import registry

    assert set(registry.SAE_CLASS_REGISTRY) == {*KINDS, *TRANSCODERS, "temporal"}
    assert set(registry.SAE_TRAINING_CLASS_REGISTRY) == {*TRAINING, *BY_BATCH}


@pytest.mark.parametrize(
    ("kind", "normalisation"),
    [
        (kind, normalisation)
        for kind in KINDS
        for normalisation in ("none", "constant_norm_rescale", "layer_norm")
        if kind != "befond" or normalisation == "none"  # sae-lens allows it no other
    ],
)
def test_an_ablation_agrees_with_encode_and_decode(subject, kind, normalisation):
    sae = random_sae(kind, normalize_activations=normalisation, apply_b_dec_to_input=kind != "befond")
    assert_agrees(subject, sl.Dictionary(sae), sae)


@pytest.mark.parametrize("kind", ["topk", "abstopk", "topk_bsf"])
def test_activations_rescaled_by_the_decoder_norm_agree(subject, kind):
    sae = random_sae(kind, rescale_acts_by_decoder_norm=True)
    assert_agrees(subject, sl.Dictionary(sae), sae)


@pytest.mark.filterwarnings("ignore::UserWarning:sae_lens")
@pytest.mark.parametrize("kind", TRAINING)
def test_a_dictionary_straight_from_training_agrees(subject, kind):
    sae = training_sae(kind, **KINDS[kind])
    assert_agrees(subject, sl.Dictionary(sae), sae)


@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_dictionary_encodes_some_features_as_it_does_all(subject, kind, tmp_path):
    sae, states = random_sae(kind), subject.last_states(PROMPTS, LAYER)
    sae.save_model(tmp_path)
    dictionary = sl.Dictionary.load(tmp_path)
    torch.testing.assert_close(dictionary.encode(states, [9, 2, 40]), sae.encode(states)[:, [9, 2, 40]])
    torch.testing.assert_close(dictionary.reconstruct(states), sae(states))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_dictionary_of_a_centred_stream_reads_it_centred(subject):
    kwargs = {"center_writing_weights": True}
    metadata = {"hook_name": "blocks.2.hook_resid_pre", "model_from_pretrained_kwargs": kwargs}
    sae = random_sae("standard", metadata=metadata)

    def centred(hook):
        return lambda x: hook(x - x.mean(-1, keepdim=True)) + x.mean(-1, keepdim=True)

    assert_agrees(subject, sl.Dictionary(sae), sae, centred)


def test_a_bfloat16_dictionary_adds_no_rounding_where_its_feature_is_silent(subject):
    sae = random_sae("jumprelu")
    sae.threshold.data[5] = 1e9
    dictionary = sl.Dictionary(sae.to(torch.bfloat16))
    silent, firing = subject.compare([sl.ablate(dictionary, f) for f in (5, range(5))], PROMPTS, controls=0)
    assert (silent.counts["silent"], len(firing.passing)) == (2, 2)


def test_a_temporal_dictionary_is_refused_by_name():
    with pytest.raises(ValueError, match="A temporal dictionary"):
        sl.Dictionary(blank_sae(32, SIZE, LAYER, "temporal", kval_topk=4, n_heads=2, bottleneck_factor=2))


def assert_margins_agree(subject, dictionary, changes):
    effect = subject.measure(sl.ablate(dictionary, range(20)), PROMPTS, controls=1)
    expected = [hook_oracle.compute_margin(subject.model, subject.tokenizer, p, changes) for p in PROMPTS]
    assert [record.edited_margin for record in effect.records] == pytest.approx(expected, abs=1e-3)
    assert abs(effect.metrics["margin"].shifts[0]) > 0.005


@pytest.mark.parametrize("family", ["gemma2", "granite"])
@pytest.mark.parametrize(
    ("metadata", "point", "width"),
    [
        ({"hook_name": "blocks.1.hook_attn_out"}, sl.Attention(1), 32),
        ({"hook_name": "blocks.1.hook_mlp_out"}, sl.MLP(1), 32),
        ({"hook_name": "blocks.1.mlp.hook_post"}, sl.MLPHidden(1), 64),
        ({"hook_name": "blocks.1.attn.hook_z", "hook_head_index": 2}, sl.Head(1, 2), 8),
    ],
)
def test_an_sae_on_a_sublayer_agrees(family, metadata, point, width):
    sae = fill(blank_sae(width, SIZE, LAYER, "standard", metadata=metadata))
    assert_margins_agree(tiny_subject(family), sl.Dictionary(sae), [(point, oracle.ablated(sae, range(20)))])


@pytest.mark.parametrize("hook_name", ["blocks.1.attn.hook_z", "model.layers.1.mlp"])
def test_an_sae_on_all_heads_or_on_a_module_agrees(hook_name):
    subject, is_heads = tiny_subject("gemma2"), hook_name.endswith("_z")
    sae, plain = (
        random_sae("standard", metadata={"hook_name": hook_name}, reshape_activations=reshape)
        for reshape in ("hook_z" if is_heads else "none", "none")
    )
    effect = subject.measure(sl.ablate(sl.Dictionary(sae), range(20)), PROMPTS, controls=0)
    block, change = subject.model.model.layers[1], oracle.ablated(plain, range(20))
    if is_heads:
        handle = block.self_attn.o_proj.register_forward_pre_hook(
            lambda m, args: change(args[0][0].clone())[None]
        )
    else:
        handle = block.mlp.register_forward_hook(lambda m, args, x: change(x[0].clone())[None])
    with handle:
        expected = [
            hook_oracle.compute_margin(subject.model, subject.tokenizer, prompt) for prompt in PROMPTS
        ]
    assert [record.edited_margin for record in effect.records] == pytest.approx(expected, abs=1e-3)
    assert effect.passing


@pytest.mark.parametrize("source", ["mlp.hook_in", "ln2.hook_normalized"])
@pytest.mark.parametrize("kind", TRANSCODERS)
def test_a_transcoder_reads_the_mlps_input_and_keeps_its_error_term(kind, source):
    subject, inputs = tiny_subject("gemma2"), []
    metadata = {"hook_name": f"blocks.1.{source}", "hook_name_out": "blocks.1.hook_mlp_out"}
    sae = fill(blank_sae(32, SIZE, LAYER, kind, d_out=32, k=16, metadata=metadata))

    def capture(module, args, output):
        normalized = args[0] / (args[0].square().mean(-1, keepdim=True) + module.eps).sqrt()
        inputs.append((output if source == "mlp.hook_in" else normalized)[0])

    def change(x):
        activations = sae.encode(inputs[-1])
        x[1:] += (sae.decode(activations * (torch.arange(SIZE) >= 20)) - sae.decode(activations))[1:]
        return x

    with subject.model.model.layers[1].pre_feedforward_layernorm.register_forward_hook(capture):
        assert_margins_agree(subject, sl.Dictionary(sae), [(sl.MLP(1), change)])


def test_screening_estimates_the_effect_of_a_transcoders_feature(subject):
    metadata = {"hook_name": "blocks.1.mlp.hook_in", "hook_name_out": "blocks.1.hook_mlp_out"}
    sae = fill(blank_sae(32, SIZE, LAYER, "transcoder", d_out=32, metadata=metadata))
    sae.W_dec.data /= 100  # so that the first-order estimate is nearly exact
    result = sl.screen(subject, sl.Dictionary(sae), PROMPTS, top=2, controls=0)
    assert {effect.family_size for effect in result.effects.values()} == {len(result.estimates)} != {2}
    assert [e.estimated_shift for e in result.estimates[:2]] == pytest.approx(
        [*result.shifts.values()], rel=0.05
    )


@pytest.mark.parametrize("kind", BY_BATCH)
def test_a_kind_that_chooses_features_across_the_batch_is_refused_until_saved(subject, kind, tmp_path):
    sae = training_sae(kind, k=4, **BY_BATCH[kind])
    with pytest.raises(ValueError, match=rf"A {kind} dictionary .* save_inference_model"):
        sl.Dictionary(sae)
    sae.save_inference_model(tmp_path)
    dictionary = sl.Dictionary.load(tmp_path)
    assert_agrees(subject, dictionary, dictionary.sae)


@pytest.mark.parametrize("normalisation", ["expected_average_only_in", "covariance_whitening"])
def test_a_normalisation_that_is_not_stored_is_refused_until_folded(subject, normalisation):
    sae = random_sae("standard", normalize_activations=normalisation)
    with pytest.raises(ValueError, match=normalisation):
        sl.Dictionary(sae)
    if normalisation == "covariance_whitening":
        sae.fold_activation_whitening(torch.ones(32), 2 * torch.eye(32), torch.eye(32) / 2)
    else:
        sae.fold_activation_norm_scaling_factor(2.0)
    assert_agrees(subject, sl.Dictionary(sae), sae)


@pytest.mark.parametrize(
    "site",
    [
        "blocks.1.hook_resid_mid",
        "blocks.0.hook_resid_pre",
        None,
    ],
)
def test_a_site_that_is_no_hook_point_is_refused_by_name(site):
    with pytest.raises(ValueError, match=f"{site!r}, is not a supported hook point"):
        sl.Dictionary(random_sae("standard", metadata={"hook_name": site}))
