"""The probe: a stock Gemma-3 decoder that reads projected image features inline, before the question."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from torch import Tensor, nn
from transformers import BatchFeature, Gemma3ForCausalLM, Gemma3TextConfig, PreTrainedTokenizerFast
from transformers.modeling_outputs import BaseModelOutputWithPooling

from studylib.probe.encoder import Encoder

IMAGE = "<image>"
MAX_SEQUENCE_LENGTH = 2**17
TEMPLATE = (
    "<bos>{% for message in messages %}{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<answer>{% endif %}"
)


@dataclass(frozen=True)
class Shape:
    """The decoder's sizes. Even layers attend within `window` tokens, by default the whole sequence."""

    layers: int
    width: int
    heads: int
    key_value_heads: int
    mlp: int
    window: int = MAX_SEQUENCE_LENGTH


class Probe(Gemma3ForCausalLM):
    """`pixel_values` are an encoder's features, [images, tokens, feature width]. Attention is causal."""

    def __init__(self, config: Gemma3TextConfig) -> None:
        super().__init__(config)
        tokens, width = config.feature_shape
        self.register_buffer("feature_mean", torch.zeros(tokens, width))
        self.register_buffer("feature_scale", torch.ones(tokens, width))
        hidden = config.hidden_size
        self.projector = nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, hidden))
        self.post_init()

    def get_image_features(self, pixel_values: Tensor, **_: Any) -> BaseModelOutputWithPooling:
        if pixel_values.shape[1:] != self.feature_mean.shape:
            raise ValueError(
                f"This probe reads features of shape {tuple(self.feature_mean.shape)}, "
                f"not {tuple(pixel_values.shape[1:])}. Use the encoder that it was trained on."
            )
        features = (pixel_values.to(self.feature_mean) - self.feature_mean) / self.feature_scale
        return BaseModelOutputWithPooling(pooler_output=self.projector(features))

    def embed_inputs(self, input_ids: Tensor, pixel_values: Tensor | None) -> Tensor:
        embeds = self.get_input_embeddings()(input_ids)
        if pixel_values is None:
            return embeds
        images = self.get_image_features(pixel_values).pooler_output.flatten(0, 1)
        return embeds.index_put((input_ids == self.config.image_token_id,), images.to(embeds.dtype))

    def forward(
        self,
        input_ids: Tensor | None = None,
        pixel_values: Tensor | None = None,
        logits_to_keep: int | Tensor = 0,
        **inputs: Any,
    ) -> Any:
        if input_ids is not None:
            inputs["inputs_embeds"] = self.embed_inputs(input_ids, pixel_values)
        return super().forward(logits_to_keep=logits_to_keep, **inputs)


@dataclass(frozen=True, eq=False)
class Processor:
    """Takes an image as a tensor of features, or as a PIL image that the frozen encoder then reads."""

    tokenizer: PreTrainedTokenizerFast
    encoder: Encoder
    image_token = IMAGE
    chat_template = TEMPLATE

    def apply_chat_template(self, messages: Any, **options: Any) -> Any:
        return self.tokenizer.apply_chat_template(messages, **options)

    def __call__(self, text: Sequence[str], images: Sequence[Any] = (), **options: Any) -> BatchFeature:
        texts = [line.replace(IMAGE, IMAGE * self.encoder.token_count) for line in text]
        inputs = BatchFeature({"input_ids": self.tokenizer(texts, **options).input_ids})
        if images:
            features = [x if isinstance(x, Tensor) else self.encoder.encode([x])[0] for x in images]
            inputs["pixel_values"] = torch.stack(features)
        return inputs


def build_word_tokenizer(texts: Iterable[str]) -> PreTrainedTokenizerFast:
    """One token for each word or run of punctuation in `texts`, in lower case. Other words read as <unk>."""
    normalizer, splitter = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    words = {word for text in texts for word, _ in splitter.pre_tokenize_str(normalizer.normalize_str(text))}
    special = ["<pad>", "<bos>", "<unk>", IMAGE, "<answer>"]
    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate([*special, *sorted(words)])}, "<unk>"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, splitter
    tokenizer.add_special_tokens(special)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        bos_token="<bos>",
        unk_token="<unk>",
        chat_template=TEMPLATE,
    )


def create_probe(shape: Shape, processor: Processor, sample: Sequence[Tensor], seed: int) -> Probe:
    """Untrained, with weights that depend on `seed` alone. Features are standardised by `sample`."""
    tokenizer, head_width = processor.tokenizer, shape.width // shape.heads
    config = Gemma3TextConfig(
        vocab_size=len(tokenizer),
        hidden_size=shape.width,
        intermediate_size=shape.mlp,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.key_value_heads,
        head_dim=head_width,
        query_pre_attn_scalar=head_width,
        max_position_embeddings=MAX_SEQUENCE_LENGTH,
        sliding_window=shape.window,
        layer_types=["full_attention" if i % 2 else "sliding_attention" for i in range(shape.layers)],
        pad_token_id=tokenizer.pad_token_id,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=None,
        use_cache=False,
        image_token_id=tokenizer.convert_tokens_to_ids(IMAGE),
        feature_shape=list(sample[0].shape),
        image_encoder=asdict(processor.encoder),
    )
    with torch.random.fork_rng(devices=[]):
        model = Probe(config)
    generator = torch.Generator().manual_seed(seed)
    for _, weight in sorted(model.named_parameters()):
        deviation = weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0
        weight.data = deviation * torch.randn(weight.shape, generator=generator)
    scale, mean = torch.std_mean(torch.stack(list(sample)).float(), dim=0, correction=0)
    model.feature_mean.copy_(mean)
    model.feature_scale.copy_(scale.where(scale > 0, 1))
    return model.eval()


def save_probe(model: Probe, processor: Processor, directory: Path) -> None:
    model.save_pretrained(directory)
    processor.tokenizer.save_pretrained(directory)


def load_probe(directory: Path) -> tuple[Probe, Processor]:
    """The two arguments of a `Subject`."""
    model = Probe.from_pretrained(directory, use_safetensors=True)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(directory)
    return model, Processor(tokenizer, Encoder(**model.config.image_encoder))
