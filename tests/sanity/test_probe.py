"""The probe: shared image tokens change no margin and no gradient, and the encoders read real formats."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import studylib as sl
from fixtures.paraphrase.stand_ins import save_tiny_siglip
from fixtures.paraphrase.tiers import GPU
from studylib.probe.encoder import Encoder
from studylib.probe.model import Shape, load_probe, save_probe
from studylib.probe.training import Schedule, compute_answer_logits, compute_loss, train_probe
from studylib.prompts.wordings import ask
from tests.sanity import probe_oracle as oracle

SHAPE = Shape(layers=2, width=16, heads=2, key_value_heads=1, mlp=32, window=6)


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STUDYLIB_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def siglip(tmp_path_factory):
    return save_tiny_siglip(tmp_path_factory.mktemp("siglip"))


def make_mixed_prompts(features):
    """Interleaved, and with unequal numbers of questions, so that a packed row holds two images."""
    prompts = [
        prompt
        for i, (image, step) in enumerate(zip(features, (2, 25, 49), strict=True))
        for finding in oracle.FINDINGS
        for prompt in ask(finding, i % 2, cluster=f"{i} {finding}", image=image)[i::step]
    ]
    return [prompts[i] for i in np.random.default_rng(0).permutation(len(prompts))]


def make_noise(seed, size=(40, 30)):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=size, dtype=np.uint8))


@pytest.mark.cpu
@pytest.mark.parametrize("grid", [1, 16])
def test_shared_image_tokens_give_the_margins_and_gradients_of_one_row_a_wording(grid):
    model, processor, features = oracle.random_probe(SHAPE, grid=grid, width=8, images=3)
    prompts = make_mixed_prompts(features)
    rows = model, processor, prompts
    torch.testing.assert_close(compute_answer_logits(*rows), oracle.row_logits(*rows), rtol=0, atol=1e-4)
    expected = oracle.gradients(oracle.row_logits, *rows)
    assert all(gradient.any() for gradient in expected)
    torch.testing.assert_close(oracle.gradients(compute_answer_logits, *rows), expected, rtol=1e-3, atol=1e-5)
    subject = sl.Subject(model, processor)
    margins = torch.tensor([record.margin for record in subject.score(prompts).records])
    torch.testing.assert_close(margins, oracle.row_margins(*rows), rtol=0, atol=1e-4)
    assert subject.describe()["pass"] == "shared prefixes"


@pytest.mark.cpu
def test_an_image_runs_once_in_training_and_in_evaluation():
    model, processor, features = oracle.random_probe(SHAPE, grid=16, width=8, images=1)
    prompts, tokens = ask("effusion", True, cluster="a", image=features[0]), []
    subject = sl.Subject(model, processor)
    subject.score(prompts[:1])  # the self-checks
    model.model.layers[0].mlp.register_forward_pre_hook(lambda _, x: tokens.append(x[0].shape[:-1].numel()))
    compute_answer_logits(model, processor, prompts)
    subject.score(prompts)
    assert len(tokens) == 2
    assert max(tokens) == 258 + sum(len(t.ids) - 258 for t in subject.encode(prompts))


@pytest.mark.cpu
def test_a_saved_probe_answers_as_before_and_its_head_stays_tied(tmp_path):
    model, processor, features = oracle.random_probe(SHAPE, grid=1, width=8, images=3)
    prompts = make_mixed_prompts(features)
    save_probe(model, processor, tmp_path)
    loaded, its_processor = load_probe(tmp_path)
    assert loaded.lm_head.weight is loaded.get_input_embeddings().weight
    assert its_processor.encoder == processor.encoder
    expected = oracle.row_margins(model, processor, prompts)
    assert torch.equal(oracle.row_margins(loaded, its_processor, prompts), expected)


@pytest.mark.cpu
def test_bad_training_input_is_named():
    model, processor, features = oracle.random_probe(SHAPE, grid=1, width=8, images=2)
    prompt = ask("effusion", True, cluster="a", image=features[0])[0]
    for batch, message in [
        ([replace(prompt, image="chest.png")], "give it features"),
        ([replace(prompt, choices=("maybe", "no"))], "one word of its vocabulary"),
        ([replace(prompt, image=torch.zeros(2, 9))], "encoder that it was trained on"),
        ([prompt], "ran out after 1 of 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            train_probe(model, processor, [batch], [[prompt]], Schedule(2, 1e-3))
    with pytest.raises(ValueError, match="`validation` is empty"):
        train_probe(model, processor, [[prompt]], [], Schedule(1, 1e-3))


@pytest.mark.cpu
def test_training_keeps_the_checkpoint_of_least_validation_loss():
    """The validation label is the opposite of the training label, so the last checkpoint is overfitted."""
    model, processor, features = oracle.random_probe(SHAPE, grid=1, width=8, images=2)
    batch, validation = (
        ask("effusion", label, cluster="a", image=features[0])[:1] for label in (True, False)
    )
    history = train_probe(
        model, processor, [batch] * 20, [validation], Schedule(20, 1e-2, checkpoint_count=5)
    )
    losses = history.validation_losses
    assert list(losses) == [4, 8, 12, 16, 20]
    assert history.selected_step == min(losses, key=losses.get) < 20
    assert compute_loss(model, processor, validation).item() == pytest.approx(min(losses.values()))


@pytest.mark.cpu
def test_the_projector_is_nonlinear_and_a_local_layer_sees_the_first_image_token():
    shape = Shape(layers=1, width=16, heads=2, key_value_heads=1, mlp=32)
    model, processor, features = oracle.random_probe(shape, grid=16, width=8, images=2)
    first, second, middle = model.get_image_features(
        torch.stack([*features, sum(features) / 2])
    ).pooler_output
    assert not torch.allclose(middle, (first + second) / 2, atol=1e-2)
    assert model.config.layer_types == ["sliding_attention"]
    other_pooled = torch.cat([features[1][:1], features[0][1:]])
    prompts = [ask("effusion", True, cluster="a", image=image)[0] for image in (features[0], other_pooled)]
    assert oracle.row_margins(model, processor, prompts).diff().abs() > 1e-4


@pytest.mark.cpu
def test_features_are_the_native_unit_embedding_and_then_averaged_patches(siglip):
    found = Encoder(str(siglip), pixels=64, grid=16).encode([make_noise(0)])[0].float()
    model = transformers.SiglipModel.from_pretrained(siglip).vision_model

    @torch.no_grad()
    def run_model(size):
        resized = np.array(make_noise(0).convert("RGB").resize((size, size), Image.Resampling.BICUBIC))
        return model(torch.tensor(resized).permute(2, 0, 1)[None] / 127.5 - 1, interpolate_pos_encoding=True)

    native, enlarged = (torch.nn.functional.normalize(run_model(size).pooler_output)[0] for size in (32, 64))
    assert (found[0] - native).norm() < min(0.01, (found[0] - enlarged).norm() / 5)
    patches = run_model(64).last_hidden_state.view(16, 2, 16, 2, 8).mean((1, 3)).flatten(0, 1)
    torch.testing.assert_close(found[1:], patches, rtol=0, atol=0.03)


@pytest.mark.cpu
@pytest.mark.parametrize(("pixels", "expected_sizes"), [(32, [32]), (64, [32, 64])])
def test_the_native_resolution_takes_one_encoder_pass(siglip, pixels, expected_sizes):
    sizes = []

    def record_size(module, inputs):
        if isinstance(module, torch.nn.Conv2d):
            sizes.append(inputs[0].shape[-1])

    with torch.nn.modules.module.register_module_forward_pre_hook(record_size):
        Encoder(str(siglip), pixels=pixels, grid=2).encode([make_noise(0)])
    assert sizes == expected_sizes


@pytest.mark.cpu
def test_features_are_computed_once_and_again_when_a_file_changes(siglip, tmp_path, monkeypatch):
    paths = [tmp_path / f"{i}.png" for i in range(3)]
    for i, path in enumerate(paths):
        make_noise(i).save(path)
    encoder, encode, encoded = Encoder(str(siglip), pixels=32, grid=2), Encoder.encode, []
    monkeypatch.setattr("studylib.probe.encoder.SHARD_SIZE", 2)
    monkeypatch.setattr(Encoder, "encode", lambda self, some: encoded.extend(some) or encode(self, some))
    first = torch.stack(encoder.load_features(paths))
    make_noise(9, (20, 20)).save(paths[2])
    second = torch.stack(encoder.load_features(paths))
    assert encoded == [*paths, paths[2]]
    assert [torch.equal(a, b) for a, b in zip(first, second, strict=True)] == [True, True, False]


@pytest.mark.cpu
def test_an_unsuitable_encoder_is_refused(siglip, tmp_path):
    transformers.GPT2Config().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="gpt2 model, not SigLIP"):
        Encoder(str(tmp_path), pixels=32, grid=2).encode([make_noise(0)])
    with pytest.raises(ValueError, match="only 16 patches a side"):
        Encoder(str(siglip), pixels=32, grid=17).encode([make_noise(0)])


@pytest.mark.thorough
def test_the_gpu_tier_has_the_published_size():
    model, _, features = oracle.random_probe(GPU.shape, grid=GPU.encoder.grid, width=1152, images=2)
    assert len(features[0]) == 257
    assert round(model.num_parameters() / 1e6) == 14
    assert model.config.head_dim == 64
    assert model.config.sliding_window > 1000
    assert set(model.config.layer_types) == {"sliding_attention", "full_attention"}


@pytest.mark.thorough
@pytest.mark.parametrize(
    "vision",
    [
        {"layers": 1, "width": 16, "head_width": 8, "patch_size": 8},
        {
            "timm_model_name": "test_vit",
            "timm_model_pretrained": False,
            "timm_pool": "avg",
            "timm_proj": "linear",
        },
    ],
    ids=["native", "timm"],
)
def test_an_open_clip_encoder_feeds_a_probe(tmp_path, vision):
    open_clip = pytest.importorskip("open_clip")
    from safetensors.torch import save_file

    text = {"context_length": 4, "vocab_size": 8, "width": 8, "heads": 1, "layers": 1}
    config = {"embed_dim": 12, "vision_cfg": vision | {"image_size": 32}, "text_cfg": text}
    (tmp_path / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    save_file(open_clip.CLIP(**config).state_dict(), tmp_path / "open_clip_model.safetensors")
    clip, prepare = open_clip.create_model_from_pretrained(f"local-dir:{tmp_path}")
    with torch.no_grad():
        expected = clip.eval().encode_image(prepare(make_noise(0).convert("RGB"))[None])[0]
    encoder = Encoder(f"open_clip:local-dir:{tmp_path}", pixels=32, grid=2)
    found = encoder.encode([make_noise(0)])[0].float()
    torch.testing.assert_close(found[0, :12], expected / expected.norm(), rtol=2e-3, atol=1e-3)
    enlarged = replace(encoder, pixels=64, grid=4).encode([make_noise(0)])[0].float()
    assert enlarged.shape == (17, found.shape[1])
    assert torch.equal(enlarged[0], found[0])

    model, processor, _ = oracle.random_probe(SHAPE, grid=2, width=found.shape[1], images=3)
    subject = sl.Subject(model, replace(processor, encoder=encoder))
    asked = (
        ask("effusion", True, cluster="a", image=image)[:2] for image in (make_noise(0), found, make_noise(1))
    )
    picture, features, other = ([r.margin for r in subject.score(prompts).records] for prompts in asked)
    assert picture == pytest.approx(features, abs=1e-5)
    assert picture != pytest.approx(other, abs=1e-5)
