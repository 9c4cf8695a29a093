"""The user's model. It is only read: each batch runs on a replica, under one lock."""

import threading
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, get_args

import torch
from torch import nn

from studylib.models import precision as arithmetic
from studylib.models.hook_points import HookPoint, Location, MissingHookPoint, Residual
from studylib.models.replica import HookWrapper, guard_hook, replicate
from studylib.models.runner import Runner, Tap, find_blocks
from studylib.models.structure import BlockStructure, find_structure

Precision = Literal["float32", "native"]

MODEL_LOCK = threading.RLock()
"""Held during each batch, because an external edit changes the user's model while its context is open."""


class LanguageModel:
    def __init__(self, model: Any, *, precision: Precision, fast_matmul: bool) -> None:
        if precision not in get_args(Precision):
            raise ValueError(f'precision must be "float32" or "native", not {precision!r}.')
        self.module = getattr(model, "_orig_mod", model)
        self.precision, self.fast_matmul = precision, fast_matmul and arithmetic.HAS_ONEDNN
        self.name = type(self.module).__name__
        if not hasattr(self.module, "get_output_embeddings") or self.module.get_output_embeddings() is None:
            raise TypeError(f"{self.name} has no language-model head. Load it with AutoModelForCausalLM.")
        if self.module.config.is_encoder_decoder:
            raise TypeError(f"{self.name} is an encoder-decoder. A subject must be a decoder.")
        if getattr(getattr(self.module, "active_peft_config", None), "is_prompt_learning", False):
            raise TypeError(f"{self.name} is not supported: its adapter adds virtual tokens to the prompt.")
        self.config = self.module.config.get_text_config()
        self.width: int = self.config.hidden_size
        self.layer_count = len(find_blocks(self.module))
        if not self.layer_count:
            raise TypeError(f"{self.name} has no list of {self.config.num_hidden_layers} blocks to edit.")
        self.image_token: int | None = getattr(self.module.config, "image_token_id", None)
        self._signature: object = None
        self._cache: dict[str, Any] = {}
        self._output_lengths: dict[int, int] = {}

    @property
    def device(self) -> torch.device:
        """Where inputs go. Offloaded weights are on the meta device, and take their inputs from the CPU."""
        device = self.module.get_input_embeddings().weight.device
        return torch.device("cpu") if device.type == "meta" else device

    def validate_cache(self) -> None:
        """Forget what was found about the model if its modules, dtype or device have changed since."""
        with MODEL_LOCK:
            modules = [(module, vars(module).get("forward")) for module in self.module.modules()]
            signature = modules, self.module.dtype, self.device, self._get_native_eps()
            if signature != self._signature:
                self._cache, self._signature = {}, signature

    def get_cached[T](self, name: str, compute: Callable[[], T]) -> T:
        with MODEL_LOCK:
            if name not in self._cache:
                self._cache[name] = compute()
            return self._cache[name]

    def create_runner(self, wrap_hook: HookWrapper | None = guard_hook) -> Runner:
        """The caller holds MODEL_LOCK while it creates and uses the runner."""
        product, eps, _ = self.get_cached("arithmetic", self._choose_arithmetic)
        if product is None:
            replica = replicate(self.module, lambda tensor: tensor, wrap_hook)
        else:
            is_large = self.width >= 128 or self.config.vocab_size >= 2**14  # enough to repay the rerouting
            reroute = self.fast_matmul and self.device.type == "cpu" and is_large
            convert = partial(arithmetic.convert_weight, product=product, reroute_float32=reroute)
            replica = replicate(self.module, convert, wrap_hook)
            if self.module.dtype in arithmetic.HALF_DTYPES:
                _use_float32_kernels(replica)
        return Runner(replica, self.device, eps, self._output_lengths)

    def describe_precision(self) -> str:
        return self.get_cached("arithmetic", self._choose_arithmetic)[2]

    def _get_native_eps(self) -> tuple[float, bool]:
        """The rounding step of the model's own arithmetic, and whether a global setting of torch causes it."""
        kind = self.device.type
        if torch.is_autocast_enabled(kind):
            return torch.finfo(torch.get_autocast_dtype(kind)).eps, True
        eps = torch.finfo(self.module.dtype).eps
        if kind == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
            return max(eps, torch.finfo(torch.float16).eps), True
        return eps, False

    def _choose_arithmetic(self) -> tuple[arithmetic.Product | None, float, str]:
        """The matrix product (None for the model's own), its relative error, and a description."""
        (eps, is_global), is_half = self._get_native_eps(), self.module.dtype in arithmetic.HALF_DTYPES
        upcast = partial(arithmetic.multiply_upcast, onednn=self.fast_matmul)
        if not is_half and not is_global:
            return upcast, eps, "float32"
        if self.precision == "native":
            return None, eps, "native"
        if is_global or getattr(self.module, "is_quantized", False):
            reason = "autocast or TF32 is enabled" if is_global else "its weights are quantised"
            warnings.warn(f"{self.name} runs in its native precision, because {reason}.", stacklevel=2)
            return None, eps, f"native, because {reason}"
        weights = [w for w in self.module.parameters() if w.ndim == 2 and w.dtype == self.module.dtype]
        weight = max((w for w in weights if not w.is_meta), key=lambda w: w.shape[1], default=torch.eye(2))
        for product in [arithmetic.multiply_split] * weight.is_cuda + [upcast]:
            if (error := arithmetic.measure_product_error(product, weight)) <= arithmetic.MAX_PRODUCT_ERROR:
                break
        return product, max(error, torch.finfo(torch.float32).eps), "float32"

    def get_structure(self) -> list[BlockStructure]:
        def compute() -> list[BlockStructure]:
            with torch.no_grad():
                return find_structure(self.create_runner(wrap_hook=None))

        return self.get_cached("structure", compute)

    def locate(self, point: HookPoint) -> Location:
        if point.layer >= self.layer_count:
            name = point if isinstance(point, Residual) else f"layer {point.layer} in {point}"
            raise ValueError(f"Unknown {name}: {self.name} has layers 0 to {self.layer_count - 1}.")
        if isinstance(point, Residual):  # the commonest case needs no analysis of the blocks
            return Location(Tap(point.layer, width=self.width))
        try:
            return point.locate(self.get_structure()[point.layer])
        except MissingHookPoint as error:
            raise ValueError(f"No hook point {point}: block {point.layer} of {self.name} {error}.") from None


def _use_float32_kernels(replica: nn.Module) -> None:
    """Flash attention and grouped expert products take half precision only."""
    for config in {id(c): c for m in replica.modules() if (c := vars(m).get("config"))}.values():
        if "flash" in (getattr(config, "_attn_implementation", None) or ""):
            vars(config)["_attn_implementation_internal"] = "eager"
        vars(config)["_experts_implementation_internal"] = "eager"
