"""Images are copied, converted by the stock processor, and never served from a stale cache."""

import numpy as np
import peft
import PIL.Image
import pytest
import torch
from peft.helpers import rescale_adapter_scale

import studylib as sl
from fixtures.tiny_vision import tiny_image, tiny_vision_subject
from studylib.models.images import Images, load_image
from tests.sanity import vision_oracle as oracle

pytestmark = pytest.mark.cpu
PROMPTS = [sl.Prompt("q", ("a", "b"), 0, image=tiny_image(seed)) for seed in range(2)]


def get_margins(subject, prompts=PROMPTS):
    return [record.margin for record in subject.score(prompts).records]


@torch.no_grad()
def get_features(images):
    return torch.stack(
        [images.features(image, images.model) for image in images.prepare([p.image for p in PROMPTS])]
    )


@pytest.mark.parametrize("family", ["gemma3", "idefics3"])
def test_transparency_is_converted_by_the_processor(family, tmp_path):
    subject, pixels = tiny_vision_subject(family, layers=2), np.zeros((24, 24, 4), np.uint8)
    pixels[:8, :, 3] = 255
    marks = PIL.Image.fromarray(pixels)
    marks.save(tmp_path / "marks.png")
    sources = [marks, marks.convert("LA"), tmp_path / "marks.png", marks.convert("RGB")]
    prompts = [sl.Prompt("q", ("a", "b"), 0, image=source) for source in sources]
    *margins, black_square = get_margins(subject, prompts)
    assert margins == pytest.approx([oracle.margin(subject, prompts[0])] * 3, abs=1e-3)
    assert abs(black_square - margins[0]) > 0.01


def test_a_16_bit_array_is_scaled():
    assert np.asarray(load_image(np.array([[1000, 2000, 5000]], np.uint16)))[0, :, 0].tolist() == [0, 63, 255]


@pytest.mark.parametrize("add_bos", [None, False])
def test_a_processor_adds_the_bos_that_its_template_lacks(add_bos):
    stock = tiny_vision_subject(layers=2)
    stock.tokenizer.chat_template = stock.tokenizer.chat_template.replace("{{ bos_token }}", "")
    turn = {
        "role": "user",
        "content": [{"type": "image", "image": tiny_image(0)}, {"type": "text", "text": "q"}],
    }
    [expected] = stock.tokenizer.apply_chat_template([turn], add_generation_prompt=True, tokenize=True)
    subject = sl.Subject(stock.model, stock.tokenizer, add_bos=add_bos)
    assert list(subject.encode(PROMPTS)[0].ids) == list(expected[add_bos is False :])
    assert np.isfinite(get_margins(subject)).all()


@pytest.mark.parametrize("convert", [PIL.Image.fromarray, np.array, torch.tensor])
def test_prompts_share_one_copy_of_an_image(convert):
    pixels = np.full((2, 2, 3), 7, np.uint8)
    image = convert(pixels)
    first, second = (sl.Prompt(text, image=image) for text in "ab")
    image.paste(0, (0, 0, 2, 2)) if isinstance(image, PIL.Image.Image) else image.__imul__(0)
    assert first.image is second.image
    assert np.asarray(first.image).tolist() == pixels.tolist()
    assert not np.asarray(sl.Prompt("c", image=image).image).any()


def test_a_rescaled_or_disabled_vision_adapter_is_not_served_from_the_cache():
    torch.manual_seed(0)
    base = tiny_vision_subject(layers=2)
    expected = pytest.approx(get_margins(base), abs=1e-4)
    config = peft.LoraConfig(target_modules=r".*vision_tower.*fc1", init_lora_weights=False, lora_alpha=32)
    model = peft.get_peft_model(base.model, config)
    subject = sl.Subject(model, base.tokenizer)
    for context in (rescale_adapter_scale(model, 0.0), model.disable_adapter()):
        assert get_margins(subject) != expected
        with context:
            assert get_margins(subject) == expected


def test_no_change_to_the_model_or_processor_leaves_stale_features(monkeypatch):
    subject = tiny_vision_subject(layers=2)
    model, processor, scale = subject.model.eval(), subject.tokenizer, [2.0]
    tower = model.get_encoder(modality="image")
    mlp, images = tower.encoder.layers[0].mlp, Images(processor, model)
    changes = [
        lambda: mlp.fc1.weight.data.copy_(mlp.fc1.weight.data.flip(0)),
        lambda: mlp.fc1.weight.data.copy_(mlp.fc1.weight.data.flip(1)),
        lambda: setattr(tower.post_layernorm, "eps", 1.0),
        lambda: setattr(mlp, "activation_fn", torch.nn.Tanh()),
        lambda: setattr(mlp, "activation_fn", torch.nn.ReLU()),
        lambda: setattr(processor.image_processor, "image_mean", (0.1, 0.2, 0.3)),
        lambda: monkeypatch.setattr(type(mlp), "forward", lambda self, x: x),
        lambda: mlp.register_forward_hook(lambda module, inputs, output: output * scale[0]),
        lambda: scale.insert(0, -3.0),
        lambda: model.to(torch.float64),
    ]
    for change in changes:
        before = get_features(images)
        change()
        after = get_features(images)
        assert torch.equal(after, get_features(Images(processor, model)))
        assert not torch.equal(after, before)
