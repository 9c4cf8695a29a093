"""Copies the pixels that a prompt is given. Prompts with equal pixels share one copy."""

import copy
from typing import Any
from weakref import WeakValueDictionary

from xxhash import xxh3_128_digest

MAX_COPIED_STORAGE_BYTES = 2**24
_copies: WeakValueDictionary[object, Any] = WeakValueDictionary()


def hash_pixels(image: Any) -> object:
    """A hashable key for the content of a PIL image, an array or a tensor; None for anything else."""
    if hasattr(image, "getpalette"):
        return (
            image.mode,
            image.size,
            xxh3_128_digest(image.tobytes()),
            repr((image.getpalette(), image.info)),
        )
    if hasattr(image, "untyped_storage"):
        import torch

        data = image.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
        return image.dtype, image.device, image.shape, xxh3_128_digest(data)
    if hasattr(image, "__array_interface__"):
        return image.dtype.str, image.shape, xxh3_128_digest(image.tobytes())
    return None


def copy_image(image: Any) -> Any:
    """A view into a large tensor, such as a memory-mapped file of features, is not copied: it may exceed memory."""
    is_tensor = hasattr(image, "untyped_storage")
    if is_tensor and image.untyped_storage().nbytes() > max(MAX_COPIED_STORAGE_BYTES, image.nbytes):
        return image
    if (key := hash_pixels(image)) is None:
        return copy.deepcopy(image) if isinstance(image, list) else image
    shared = _copies.get(key)
    if shared is None or (shared is not image and hash_pixels(shared) != key):
        shared = _copies[key] = image.detach().clone() if is_tensor else image.copy()
    return shared
