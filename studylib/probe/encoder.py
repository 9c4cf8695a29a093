"""A frozen vision encoder, whose features are computed once and then read from disk."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional
from tqdm import tqdm

from studylib.cache import cached
from studylib.models.images import load_image

OPEN_CLIP = "open_clip:"
SHARD_SIZE = 256  # images in a cache entry: the most work that an interruption loses
BATCH_SIZE = 8
FEATURE_VERSION = 2  # part of the cache key: increment it when `Encoder.encode` changes its output

# Returns the pooled embedding [images, width] and the patches [images, width, side, side].
type Tower = Callable[[Sequence[Image.Image]], tuple[Tensor, Tensor]]


def check_readable(paths: Sequence[Path]) -> None:
    """Decode every file, so that a corrupt one is reported before any encoding. Success is cached."""

    def get_decode_error(path: Path) -> str | None:
        try:
            load_image(path)
        except ValueError as error:
            return str(error)
        return None

    def check_all(_: Path) -> None:
        with ThreadPoolExecutor() as pool:
            errors = list(filter(None, pool.map(get_decode_error, paths)))
        if errors:
            raise ValueError("\n".join([f"Unreadable images: {len(errors)} of {len(paths)}.", *errors[:20]]))

    cached("readable", [get_file_key(path) for path in paths], check_all)


@dataclass(frozen=True)
class Encoder:
    """Turns an image into 1 + grid^2 tokens: the pooled embedding, then the patches averaged to a grid.

    `name` is a transformers SigLIP model or directory, or "open_clip:" and then an open_clip identifier
    ("hf-hub:org/repo" or "local-dir:directory"). The patches are computed at `pixels`, with interpolated
    position embeddings. The pooled embedding is computed at the model's native resolution, which takes a
    second pass if `pixels` differs, and is L2-normalised.
    """

    name: str
    pixels: int
    grid: int
    dtype: str = "float32"

    @property
    def token_count(self) -> int:
        return 1 + self.grid**2

    @torch.no_grad()
    def encode(self, images: Sequence[Path | Image.Image]) -> Tensor:
        """[images, tokens, width] in float16. The narrower of embedding and patches is padded with zeros."""
        decoded = [load_image(image) for image in images]
        outputs = [tower(decoded) for tower in self._towers]
        pooled, patches = functional.normalize(outputs[0][0].float()), outputs[-1][1].float()
        if (side := patches.shape[-1]) < self.grid:
            raise ValueError(f"{self} has only {side} patches a side: lower `grid` or raise `pixels`.")
        parts = pooled[:, None], functional.adaptive_avg_pool2d(patches, self.grid).flatten(2).mT
        width = max(part.shape[-1] for part in parts)
        tokens = torch.cat([functional.pad(p.half(), (0, width - p.shape[-1])) for p in parts], dim=1).cpu()
        if not tokens.isfinite().all():
            raise ValueError(f"{self} gives features that are NaN, or too large for float16.")
        return tokens

    def load_features(self, paths: Sequence[Path]) -> list[Tensor]:
        """Each file's tokens, memory-mapped from the cache. A changed size or mtime invalidates its shard."""
        features: list[Tensor] = []
        for shard, key in tqdm(self.list_shards(paths), desc="image features", unit="shard", disable=None):
            directory = cached("features", key, partial(self._save_features, shard))
            features.extend(torch.from_numpy(np.load(directory / "features.npy", mmap_mode="c")))
        self.__dict__.pop("_towers", None)  # free the weights before a probe is trained
        return features

    def list_shards(self, paths: Sequence[Path]) -> list[tuple[Sequence[Path], list[Any]]]:
        """The paths of each cache entry named "features", and its key."""
        key = self.get_cache_key()
        return [(shard, [key, list(map(get_file_key, shard))]) for shard in batched(paths, SHARD_SIZE)]

    def get_cache_key(self) -> list[Any]:
        """What the features depend on, including the files of an encoder that is a directory."""
        directory = Path(self.name.removeprefix(f"{OPEN_CLIP}local-dir:"))
        return [FEATURE_VERSION, asdict(self), [get_file_key(path) for path in sorted(directory.glob("*.*"))]]

    def _save_features(self, paths: Sequence[Path], directory: Path) -> None:
        features = torch.cat([self.encode(batch) for batch in batched(paths, BATCH_SIZE)])
        np.save(directory / "features.npy", features.numpy())

    @cached_property
    def _towers(self) -> list[Tower]:
        """The tower at the native resolution, and then the one at `pixels` if that differs."""
        load = load_open_clip if self.name.startswith(OPEN_CLIP) else load_siglip
        device = "cuda" if torch.cuda.is_available() else "cpu"
        return load(self.name.removeprefix(OPEN_CLIP), self.pixels, device, getattr(torch, self.dtype))


def get_file_key(path: Path) -> tuple[str, int, int]:
    stat = path.stat()
    return str(path.resolve()), stat.st_size, stat.st_mtime_ns


def load_siglip(name: str, pixels: int, device: str, dtype: torch.dtype) -> list[Tower]:
    from transformers import AutoConfig, AutoImageProcessor, AutoModel

    if (kind := AutoConfig.from_pretrained(name).model_type) not in ("siglip", "siglip_vision_model"):
        raise ValueError(f"{name} is a {kind} model, not SigLIP. Other encoders load as '{OPEN_CLIP}...'.")
    processor = AutoImageProcessor.from_pretrained(name)
    full_model = AutoModel.from_pretrained(name, dtype=dtype, use_safetensors=True)
    model = getattr(full_model, "vision_model", full_model).to(device)

    def run_tower(size: int, images: Sequence[Image.Image]) -> tuple[Tensor, Tensor]:
        inputs = processor(images=images, size={"height": size, "width": size}, return_tensors="pt")
        output = model(inputs.pixel_values.to(device, dtype), interpolate_pos_encoding=True)
        side = size // model.config.patch_size
        return output.pooler_output, output.last_hidden_state.mT.unflatten(2, (side, side))

    return [partial(run_tower, size) for size in dict.fromkeys([model.config.image_size, pixels])]


def load_open_clip(name: str, pixels: int, device: str, dtype: torch.dtype) -> list[Tower]:
    try:
        import open_clip
    except ImportError as error:
        raise ImportError(
            "This encoder needs open_clip. Install studylib with its 'vision' extra."
        ) from error

    def run_tower(model: Any, transform: Any, images: Sequence[Image.Image]) -> tuple[Tensor, Tensor]:
        values = torch.stack([transform(image) for image in images]).to(device, dtype)
        output = model.forward_intermediates(values, indices=1, normalize_intermediates=True)
        return output["image_features"], output["image_intermediates"][0]

    loaded = [open_clip.create_model_from_pretrained(name)]
    if not np.all(np.equal(loaded[0][0].visual.image_size, pixels)):
        loaded.append(open_clip.create_model_from_pretrained(name, force_image_size=pixels))
    return [partial(run_tower, clip.visual.to(device, dtype).eval(), transform) for clip, transform in loaded]
