"""Loads a stock model, and never runs code that came with its weights."""

import copy
import os
from typing import Any

import psutil
import torch
import transformers

from studylib.models.precision import HALF_DTYPES


def load_model(
    name: str | os.PathLike[str], dtype: torch.dtype | str | None, device: Any, revision: str | None
) -> tuple[Any, Any]:
    source = {
        "pretrained_model_name_or_path": os.fspath(name),
        "revision": revision,
        "trust_remote_code": False,
    }
    config = transformers.AutoConfig.from_pretrained(**source)
    has_vision = getattr(config, "vision_config", None) is not None
    models = transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM
    processors = transformers.AutoProcessor if has_vision else transformers.AutoTokenizer
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    if dtype is None:
        with torch.device("meta"):
            parameter_count = models.from_config(
                copy.deepcopy(config), trust_remote_code=False
            ).num_parameters()
        dtype = choose_dtype(name, config.dtype, 4 * parameter_count, device)
    model = models.from_pretrained(**source, dtype=dtype, device_map=device, weights_only=True)
    for module in model.modules():  # a half-precision load rounds Gemma's sqrt(width) by up to 0.4%
        if hasattr(module, "scalar_embed_scale"):
            module.embed_scale = module.embed_scale.new_tensor(module.scalar_embed_scale, dtype=torch.float32)
    return model, processors.from_pretrained(**source)


def choose_dtype(name: object, stored: torch.dtype | None, float32_bytes: int, device: Any) -> torch.dtype:
    """A half-precision checkpoint keeps its dtype on a GPU. A CPU is faster in float32, if that fits."""
    free_bytes = get_free_memory(device)
    fits = 1.2 * float32_bytes < free_bytes
    is_cpu = str(device) == "cpu" or (device == "auto" and not torch.cuda.is_available())
    if stored is not None and stored in HALF_DTYPES and not (is_cpu and fits):
        return stored
    if not fits:
        raise MemoryError(
            f"{name} needs {float32_bytes / 2**30:.1f} GiB in float32, and {free_bytes / 2**30:.1f} GiB are free. "
            'Pass dtype="bfloat16" to round its weights, or dtype="float32" to load it all the same.'
        )
    return torch.float32


def get_free_memory(device: Any) -> int:
    if device == "auto" and torch.cuda.is_available():
        return sum(torch.cuda.mem_get_info(i)[0] for i in range(torch.cuda.device_count()))
    return (
        torch.cuda.mem_get_info(device)[0]
        if str(device).startswith("cuda")
        else psutil.virtual_memory().available
    )


def get_commit(name: str | os.PathLike[str], revision: str | None) -> str | None:
    """The hub commit that a name stands for; None for a directory."""
    path = transformers.utils.cached_file(os.fspath(name), "config.json", revision=revision)
    return transformers.utils.extract_commit_hash(path, None)
