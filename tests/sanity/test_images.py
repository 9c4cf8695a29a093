"""Prompts with images give what the stock processor and model give, and each image is encoded once."""

from dataclasses import replace
from functools import cache

import numpy as np
import PIL.Image
import pytest
import torch

import studylib as sl
from fixtures.tiny import tiny_subject
from fixtures.tiny_vision import IMAGE_TOKENS, tiny_image, tiny_vision_subject
from studylib.models import images
from tests.sanity import vision_oracle as oracle

cpu, thorough = pytest.mark.cpu, pytest.mark.thorough
subject_of = cache(tiny_vision_subject)
WIDE, OTHER, SQUARE = tiny_image(0), tiny_image(1), tiny_image(2, (30, 30))
PROMPTS = [
    sl.Prompt("ab?", ("y", "no"), 0, image=WIDE),
    sl.Prompt("ab?", ("y", "no"), 0, image=OTHER),
    sl.Prompt("abcde?", ("y", "n"), 1, image=WIDE),
    sl.Prompt("c", ("y", "n"), 0, image=SQUARE),
    sl.Prompt("ab?", ("y", "n"), 0),
]
VECTOR = torch.linspace(-1, 1, 32)
LAYOUTS = [
    pytest.param("gemma3", True, marks=cpu),
    pytest.param("idefics3", True, marks=cpu),
    pytest.param("gemma3", False, marks=thorough),
    pytest.param("idefics3", False, marks=thorough),
]


def margins(subject, prompts):
    return [record.margin for record in subject.score(prompts).records]


def expected(subject, prompts):
    return pytest.approx([oracle.margin(subject, prompt) for prompt in prompts], abs=1e-3)


def encodings(subject):
    """A list that grows by one each time that the vision encoder runs."""
    runs, cache = [], subject.engine.tokenizer.images
    encode = cache.encode
    cache.encode = lambda image, model: runs.append(1) or encode(image, model)
    return runs


@pytest.mark.parametrize(("family", "tiles"), LAYOUTS)
def test_margins_agree_with_a_plain_forward_pass(family, tiles):
    subject = subject_of(family, tiles=tiles)
    found = margins(subject, PROMPTS)
    assert subject.describe()["pass"] == "shared prefixes"
    assert found == expected(subject, PROMPTS)
    assert abs(found[0] - found[1]) > 0.01, "the image must matter"
    pictured = subject.encode(PROMPTS)[0].ids.count(subject.model.config.image_token_id)
    assert pictured == IMAGE_TOKENS * (3 if tiles else 1)


@thorough
@pytest.mark.parametrize("family", ["gemma3", "idefics3"])
@pytest.mark.parametrize("plain", [False, True], ids=["shared", "plain"])
def test_edits_agree_with_plain_hooks(family, plain):
    subject = tiny_vision_subject(family, tiles=True)
    if plain:
        subject.engine.get_fallback_reason = lambda: "the test says so"
    prompts, donors = PROMPTS[:4], [PROMPTS[i] for i in (2, 0, 4, 1)]
    inside = [[t.ids.index(subject.model.config.image_token_id) + 4] for t in subject.encode(prompts)]
    edits = [sl.patch(1, donors), sl.steer(1, VECTOR), sl.steer(1, 5 * VECTOR, positions=inside)]
    effects = subject.compare(edits, prompts, controls=0)
    for i, prompt in enumerate(prompts):
        donor = oracle.state(subject, donors[i], 1)[-1:]
        changes = [
            lambda x, last, donor=donor: x.index_copy(0, torch.tensor([last]), donor),
            lambda x, last: torch.cat([x[:1], x[1:] + VECTOR]),
            lambda x, last, at=inside[i]: x.index_add(0, torch.tensor(at), 5 * VECTOR[None]),
        ]
        assert [effect.records[i].edited_margin for effect in effects] == pytest.approx(
            [oracle.margin(subject, prompt, 1, change) for change in changes], abs=1e-3
        )


@cpu
def test_the_oracle_would_notice_causal_attention_within_a_gemma_image():
    subject = subject_of("gemma3", tiles=True)
    batch = oracle.inputs(subject, PROMPTS[0])
    both_ways = oracle.logits(subject, batch)[-1]
    del batch["token_type_ids"]
    assert (oracle.logits(subject, batch)[-1] - both_ways).abs().max() > 0.01


@cpu
def test_an_image_is_encoded_once_and_its_tokens_run_once():
    subject = tiny_vision_subject("idefics3")
    runs, rows = encodings(subject), []
    subject.score(PROMPTS)
    subject.measure(sl.patch(1, PROMPTS[::-1]), PROMPTS, controls=1)
    subject.model.get_decoder().layers[0].mlp.register_forward_hook(lambda m, i, x: rows.append(x.shape[1]))
    questions = [sl.Prompt(letter, ("y", "n"), 0, image=WIDE.copy()) for letter in "abcdefgh"]
    subject.score(questions)
    assert len(runs) == 3
    assert rows == [len(subject.encode(questions)[0].ids) + 7 * 3]  # a letter and two marks of turns


@thorough
def test_kept_features_are_bounded(monkeypatch):
    subject = tiny_vision_subject()
    monkeypatch.setattr(images, "MAX_FEATURE_BYTES", 2 * IMAGE_TOKENS * subject.width * 4)
    runs = encodings(subject)
    for i in (0, 1, 0, 3, 0, 1):  # the third image pushes out the second
        subject.score([PROMPTS[i]])
    assert len(runs) == 4


@thorough
def test_nothing_stale_is_used_after_a_change_of_weights_settings_or_file(tmp_path):
    subject, path = tiny_vision_subject("idefics3"), tmp_path / "scan.png"
    WIDE.save(path)
    seen = []
    for image, change in [
        (WIDE, lambda: None),
        (WIDE, lambda: subject.model.model.connector.modality_projection.proj.weight.data.mul_(-2)),
        (WIDE, lambda: setattr(subject.tokenizer.image_processor, "do_image_splitting", True)),
        (OTHER, lambda: OTHER.save(path)),
    ]:
        change()
        seen += margins(subject, [replace(PROMPTS[0], image=path)])
        assert seen[-1:] == expected(subject, [replace(PROMPTS[0], image=image)])
    assert np.abs(np.diff(seen)).min() > 0.01


@thorough
@pytest.mark.parametrize("family", ["gemma3", "idefics3"])
def test_a_saved_model_loads_with_its_processor(family, tmp_path):
    saved = subject_of(family, tiles=False)
    saved.model.save_pretrained(tmp_path)
    saved.tokenizer.save_pretrained(tmp_path)
    assert margins(sl.Subject.load(tmp_path, device="cpu"), PROMPTS) == expected(saved, PROMPTS)
    rounded = sl.Subject.load(tmp_path, device="cpu", dtype="bfloat16")
    assert margins(rounded, PROMPTS) == pytest.approx(margins(saved, PROMPTS), abs=0.3)


@cpu
def test_a_16_bit_radiograph_keeps_its_contrast(tmp_path):
    deep = PIL.Image.fromarray(np.array([[1000, 2000, 5000]], np.uint16))
    deep.save(tmp_path / "deep.png")
    for source in (deep, tmp_path / "deep.png"):
        assert np.asarray(images.load_image(source))[0, :, 0].tolist() == [0, 63, 255]


@cpu
def test_bad_input_is_named(tmp_path):
    subject = subject_of("idefics3", tiles=True)
    (tmp_path / "text.png").write_text("not an image")
    for name in ("absent.png", "text.png"):
        with pytest.raises(ValueError, match=f"{name} cannot be read"):
            subject.score([replace(PROMPTS[0], image=tmp_path / name)])
    with pytest.raises(ValueError, match="reads only text"):
        tiny_subject().score(PROMPTS)
    for prompt in (PROMPTS[0], PROMPTS[4]):
        with pytest.raises(ValueError, match="holds the image placeholder '<image>'"):
            subject.score([replace(prompt, text="<image> What is this?")])


@thorough
def test_a_model_that_does_more_with_an_image_is_refused():
    subject = tiny_vision_subject("idefics3")
    merge = subject.model.model.inputs_merger
    subject.model.model.inputs_merger = lambda **inputs: 2 * merge(**inputs)
    with pytest.raises(TypeError, match="not supported with images"):
        subject.score(PROMPTS)


@pytest.mark.small
@pytest.mark.parametrize("tiles", [False, True])
def test_smolvlm_agrees_with_a_plain_forward_pass(tiles):
    subject = sl.Subject.load("HuggingFaceTB/SmolVLM-256M-Instruct", dtype="float32", device="cpu")
    subject.tokenizer.image_processor.do_image_splitting = tiles
    subject.tokenizer.image_processor.size["longest_edge"] = 1024  # two tiles and the whole
    prompts = [
        sl.Prompt(text, ("Yes", "No"), 0, image=WIDE) for text in ("Is it red?", "Is it a cat or not?")
    ]
    yes, no = (
        subject.tokenizer.tokenizer.encode(word, add_special_tokens=False)[0] for word in (" Yes", " No")
    )
    logits = [oracle.logits(subject, oracle.inputs(subject, prompt))[-1] for prompt in prompts]
    assert margins(subject, prompts) == pytest.approx([float(x[yes] - x[no]) for x in logits], abs=1e-3)
    assert subject.encode(prompts)[0].ids.count(subject.model.config.image_token_id) == (192 if tiles else 64)
