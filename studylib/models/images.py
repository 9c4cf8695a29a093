"""Runs each image through the processor and the vision encoder once, until either of them changes."""

import os
import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageOps
import torch
from torch import Tensor, nn
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from studylib.prompts.copies import hash_pixels

TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
MAX_FEATURE_BYTES = 2**30  # 400 images of MedGemma's in float32, or 7,000 of SmolVLM's unsplit
MAX_LAYOUTS = 2**14
_CACHE_LOCK = threading.RLock()


@dataclass(frozen=True, eq=False)
class Image:
    """`key` hashes the processor's output, and `text` is its expansion of the image's placeholder."""

    source: Any
    key: int
    text: str
    bidirectional: bool

    def get_fingerprint_inputs(self) -> object:
        return self.key, self.text


def load_image(source: Any) -> Any:
    """Open a file, and scale deep pixels to 8 bits. Transparency is left to the processor's own conversion."""
    if isinstance(source, str | os.PathLike):
        try:
            with PIL.Image.open(source) as file:
                source = PIL.ImageOps.exif_transpose(file)
        except (OSError, SyntaxError, PIL.Image.DecompressionBombError) as error:
            raise ValueError(f"The image {source} cannot be read: {error}") from error
    is_pil = isinstance(source, PIL.Image.Image)
    if source.mode[0] in "IF" if is_pil else getattr(source, "dtype", None) in (np.uint16, np.int16):
        pixels = np.asarray(source, dtype=float)  # a direct conversion clips 16-bit radiographs to white
        scaled = (255 * (pixels - pixels.min()) / (np.ptp(pixels) or 1)).astype(np.uint8)
        return PIL.Image.fromarray(scaled).convert("RGB") if scaled.ndim == 2 else scaled
    return source.convert("RGB") if is_pil and not source.has_transparency_data else source


class Images:
    """An LRU cache of image features on the CPU, which `prepare` validates against the model and processor.

    Weights, attributes and `forward` methods are compared. A hook or a replaced method can hold state that
    no comparison sees, so with one attached, each call recomputes its first cached image as well.
    """

    def __init__(self, processor: Any, model: Any) -> None:
        self.processor, self.model = processor, model
        self._layouts: dict[object, Image] = {}
        self._features: OrderedDict[int, Tensor] = OrderedDict()
        self._byte_count = 0
        self._state: object = None
        self._needs_verification = False

    def prepare(self, sources: Sequence[Any]) -> list[Image | None]:
        """One Image for each of the `sources` of a call, and None for None."""
        distinct = {_identify(source): source for source in sources if source is not None}
        if not distinct:
            return [None] * len(sources)
        if not hasattr(self.processor, "image_token") or not hasattr(self.model, "get_image_features"):
            raise ValueError(
                "A prompt has an image, but the subject reads only text. "
                "Give Subject a vision-language model and its processor."
            )
        with _CACHE_LOCK:
            self._validate_cache()
            images = {name: replace(self._get_layout(s), source=s) for name, s in distinct.items()}
        return [images.get(_identify(source)) for source in sources]

    def inputs(self, source: Any, text: str, model: Any) -> dict[str, Tensor]:
        """The stock processor's output, on the device and in the dtype of `model`, which may be a replica."""
        inputs = self.processor(
            text=[text], images=[load_image(source)], add_special_tokens=False, return_tensors="pt"
        )
        return {
            name: value.to(model.device, model.dtype if value.is_floating_point() else None)
            for name, value in inputs.items()
        }

    def features(self, image: Image, model: Any) -> Tensor:
        """The cached result of `encode`, on the CPU."""
        with _CACHE_LOCK:
            features = cached = self._features.get(image.key)
            if features is None or self._needs_verification:
                features = self.encode(image, model).detach().cpu()
                if cached is not None:
                    if not torch.equal(features, cached):
                        self._clear_features()
                    self._needs_verification = False
            self._byte_count += 0 if image.key in self._features else features.nbytes
            self._features[image.key] = features
            self._features.move_to_end(image.key)
            while self._byte_count > MAX_FEATURE_BYTES and len(self._features) > 1:
                self._byte_count -= self._features.popitem(last=False)[1].nbytes
            return features

    def encode(self, image: Image, model: Any) -> Tensor:
        """Run the vision encoder. Return one row for each of the image's tokens."""
        inputs = self.inputs(image.source, self.processor.image_token, model)
        pixels = {name: value for name, value in inputs.items() if name not in TEXT_INPUTS}
        parts = model.get_image_features(**pixels).pooler_output
        return torch.cat([part.reshape(-1, part.shape[-1]) for part in parts])

    def _get_layout(self, source: Any) -> Image:
        is_file = isinstance(source, str | os.PathLike) and Path(source).is_file()
        content = xxh3_128_digest(Path(source).read_bytes()) if is_file else hash_pixels(source)
        if layout := self._layouts.get(content):
            return layout
        inputs = self.inputs(source, self.processor.image_token, self.model)
        tokens = self.processor.tokenizer.batch_decode([[i] for i in inputs["input_ids"][0].tolist()])
        digest = repr([hash_pixels(inputs[name].cpu()) for name in sorted(inputs)]).encode()
        layout = Image(None, xxh3_64_intdigest(digest) >> 8, "".join(tokens), "token_type_ids" in inputs)
        if content is not None and len(self._layouts) < MAX_LAYOUTS:
            self._layouts[content] = layout
        return layout

    def _clear_features(self) -> None:
        self._features, self._byte_count = OrderedDict(), 0

    def _validate_cache(self) -> None:
        language_modules = {*self.model.get_decoder().modules(), self.model.get_output_embeddings()}
        modules = [module for module in self.model.modules() if module not in language_modules]
        processors = [self.processor, getattr(self.processor, "image_processor", self.processor)]
        descriptions: dict[int, object] = {id(self.processor.tokenizer): len(self.processor.tokenizer)}
        state = (
            [_describe_attributes(owner, descriptions) for owner in (*modules, *processors)],
            [type(module).forward for module in modules],
            [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")],
            list(nn.modules.module._global_forward_hooks) + list(nn.modules.module._global_forward_pre_hooks),
        )
        if state != self._state:
            self._clear_features()
            self._layouts, self._state = {}, state
        self._needs_verification = bool(self._features) and bool(state[-1] or any(map(_has_hook, modules)))


def _identify(source: Any) -> object:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else id(source)


def _has_hook(module: nn.Module) -> bool:
    replaced = (callable(value) and hasattr(type(module), name) for name, value in vars(module).items())
    return bool(module._forward_hooks or module._forward_pre_hooks or any(replaced))


def _describe_attributes(owner: Any, descriptions: dict[int, object]) -> dict[str, object]:
    """Comparable values for the attributes of `owner`. `descriptions` memoizes shared ones, such as a config."""
    attributes = dict(vars(owner))
    attributes |= attributes.pop("_parameters", {}) | attributes.pop("_buffers", {})
    children = list(attributes.pop("_modules", ()))
    for value in attributes.values():
        if id(value) not in descriptions:
            descriptions[id(value)] = _checksum(value) if isinstance(value, Tensor) else repr(value)
    return {name: descriptions[id(value)] for name, value in attributes.items()} | {"_modules": children}


def _checksum(tensor: Tensor) -> object:
    """Hash the row and column sums, so that a weight matrix stays on its device."""
    if tensor.is_meta or not tensor.numel():
        return tensor.dtype, tensor.shape
    matrix = torch.atleast_1d(tensor.detach())[..., None].flatten(1)
    return tensor.dtype, hash_pixels(torch.cat([matrix.sum(axis, dtype=torch.float32) for axis in (0, 1)]))
