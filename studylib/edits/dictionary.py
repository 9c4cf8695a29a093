"""A sae-lens sparse autoencoder or transcoder, at its hook point."""

import os
import re
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from torch import Tensor

from studylib.models import hook_points
from studylib.models.hook_points import HookPoint
from studylib.models.replica import replicate

# The attributes that hold one entry for each feature, for the kinds whose features are encoded independently.
SEPARABLE = {
    "StandardSAE": ("W_enc", "b_enc"),
    "JumpReLUSAE": ("W_enc", "b_enc", "threshold"),
    "GatedSAE": ("W_enc", "b_gate", "b_mag", "r_mag"),
    "Transcoder": ("W_enc", "b_enc"),
    "SkipTranscoder": ("W_enc", "b_enc"),
    "JumpReLUTranscoder": ("W_enc", "b_enc", "threshold"),
    "JumpReLUSkipTranscoder": ("W_enc", "b_enc", "threshold"),
}
# TransformerLens's names within a block.
HOOK_POINTS: dict[str, Callable[[int], HookPoint]] = {
    "hook_resid_post": hook_points.Residual,
    "hook_out": hook_points.Residual,
    "hook_attn_out": hook_points.Attention,
    "hook_mlp_out": hook_points.MLP,
    "attn.hook_z": hook_points.AttentionHidden,
    "mlp.hook_post": hook_points.MLPHidden,
    "mlp.hook_in": hook_points.MLPInput,
    "ln2.hook_normalized": hook_points.NormalizedMLPInput,
}


class Dictionary:
    """The SAE reads the hook point `source` and writes to `point`, which differ only in a transcoder.

    Both come from its metadata. `layer` is their block, and `size` the number of features.
    With `check`, its first edit on a model is refused if it clearly belongs to another layer or model.
    """

    def __init__(self, sae: Any, *, check: bool = True) -> None:
        config, self.check = sae.cfg, check
        self.sae, self.size, self.width = sae, config.d_sae, config.d_in
        kind, metadata = config.architecture(), config.metadata
        if kind == "temporal":
            raise ValueError("A temporal dictionary does not encode one token alone, so it cannot be used.")
        self.is_transcoder = "transcoder" in kind
        self.source = self.point = _parse_hook_name("hook_name", metadata.hook_name, metadata.hook_head_index)
        if self.is_transcoder:
            self.point = _parse_hook_name("hook_name_out", metadata.hook_name_out, None)
        self.layer = self.point.layer
        if self.is_transcoder and (
            self.source.layer != self.layer
            or not isinstance(self.point, hook_points.MLP | hook_points.ModuleOutput)
        ):
            raise ValueError(
                f"A transcoder must map one MLP's input to its output, not {self.source} to {self.point}."
            )
        if "batchtopk" in kind:
            raise ValueError(
                f"A {kind} dictionary picks a token's features by the rest of its batch. Save it with "
                "save_inference_model and load that directory."
            )
        if config.normalize_activations not in ("none", "constant_norm_rescale", "layer_norm"):
            raise ValueError(
                f"The SAE expects input normalised by {config.normalize_activations!r}, with a factor that it does "
                "not store. Fold the factor into its weights first."
            )
        # TransformerLens can centre the residual stream; a stock model's has to be centred here.
        options = metadata.model_from_pretrained_kwargs or {}
        self.centred = bool(options.get("center_writing_weights")) and self.source.is_in_stream

    @classmethod
    def load(
        cls,
        release: str | os.PathLike[str],
        sae_id: str | None = None,
        *,
        device: str = "cpu",
        check: bool = True,
    ) -> "Dictionary":
        """A release and id that sae-lens knows, or a directory that it saved."""
        try:
            from sae_lens import SAE
        except ImportError as error:
            raise ImportError("Dictionaries need sae-lens. Install studylib with its 'sae' extra.") from error
        if sae_id is None and not Path(release).is_dir():
            raise ValueError(
                f"{release} is not a directory. To load from a release, give the SAE's id as well."
            )
        # sae-lens reads tensor shapes by an HTTP request, which fails offline even with a full cache.
        shape_reader = "sae_lens.loading.pretrained_sae_loaders.get_safetensors_tensor_shapes"
        with warnings.catch_warnings(), patch(shape_reader, _read_tensor_shapes):
            warnings.filterwarnings("ignore", r"\s*This SAE has non-empty model_from_pretrained_kwargs")
            return cls(
                SAE.from_pretrained(release, sae_id, device=device)
                if sae_id
                else SAE.load_from_disk(release, device=device),
                check=check,
            )

    def features(self, features: int | Sequence[int] | np.ndarray | Tensor) -> list[int]:
        """The indices as a checked list."""
        indices = np.atleast_1d(features.cpu() if isinstance(features, Tensor) else features).tolist()
        if not indices:
            raise ValueError("There are no features to edit.")
        for index in indices:
            if type(index) is not int or not 0 <= index < self.size:
                raise ValueError(
                    f"Unknown feature {index!r}: the dictionary has features 0 to {self.size - 1}."
                )
        if len(set(indices)) < len(indices):
            raise ValueError(f"A feature is listed twice in {indices}.")
        return indices

    def create_encoder(
        self, features: Sequence[int] | None, device: torch.device
    ) -> Callable[[Tensor], Tensor]:
        """A function from states to the activations of `features`, or of all, with its weights on `device`."""
        columns = SEPARABLE.get(type(self.sae).__name__, ()) if features is not None else ()
        weights = {id(getattr(self.sae, name)) for name in columns}
        index = None if features is None or columns else torch.tensor(features, device=device)

        def convert(weight: Tensor) -> Tensor:
            if columns and weight is self.sae.W_dec:  # encoding does not read it
                return weight
            return (weight[..., features] if id(weight) in weights else weight).detach().to(device)

        sae = self._replicate(convert)

        def encode(x: Tensor) -> Tensor:
            activations = sae.encode(self._prepare(x).to(device)).to_dense()
            return (activations if index is None else activations.index_select(-1, index)).to(
                x.device, torch.float32
            )

        return encode

    @property
    def is_separable(self) -> bool:
        return type(self.sae).__name__ in SEPARABLE

    def encode(self, x: Tensor, features: int | Sequence[int] | None = None) -> Tensor:
        """Activations of all features or of some, which where the kind allows costs only their columns."""
        indices = None if features is None else self.features(features)
        return self.create_encoder(indices, self.sae.W_dec.device)(x.detach())

    @torch.no_grad()
    def reconstruct(self, x: Tensor) -> Tensor:
        """The SAE's estimate of the states at `point`, from those at `source`."""
        sae, inputs = self._replicate(lambda weight: weight), self._prepare(x).to(self.sae.W_dec.device)
        return (
            sae(inputs).to(x) if self.is_transcoder else x + (sae.decode(sae.encode(inputs)) - inputs).to(x)
        )

    def directions(self, features: Sequence[int]) -> Tensor:
        """What one unit of each feature adds to the state, before `compute_scale`."""
        rows = self.sae.W_dec.detach()[list(features)].float()
        if not getattr(self.sae.cfg, "rescale_acts_by_decoder_norm", False):
            return rows
        return (
            rows
            / (
                rows.norm(dim=-1)
                if self.is_transcoder
                else self.sae.get_W_dec_norm().detach()[list(features)]
            )[:, None]
        )

    def compute_scale(self, x: Tensor) -> Tensor | float:
        """The factor by which decoding undoes the SAE's normalisation of `x`."""
        match "none" if self.is_transcoder else self.sae.cfg.normalize_activations:
            case "constant_norm_rescale":
                return self._prepare(x).norm(dim=-1, keepdim=True).float() / self.width**0.5
            case "layer_norm":
                return x.std(dim=-1, keepdim=True)
        return 1.0

    def check_width(self, width: int) -> None:
        if width != self.width:
            raise ValueError(
                f"The dictionary reads states of width {self.width}, but the model's have width {width}. "
                "Load an SAE that was trained on this model."
            )

    def _replicate(self, convert: Callable[[Tensor], Tensor]) -> Any:
        """The SAE without any hook that was left on it, for states of shape [..., width]."""
        sae = replicate(self.sae, convert)
        sae.turn_off_forward_pass_hook_z_reshaping()
        return sae

    def _prepare(self, x: Tensor) -> Tensor:
        self.check_width(x.shape[-1])
        return (x - x.mean(-1, keepdim=True) if self.centred else x).to(self.sae.W_dec.dtype)


def _read_tensor_shapes(repo_id: str, filename: str) -> dict[str, list[int]]:
    with safe_open(hf_hub_download(repo_id, filename), "pt") as file:
        return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118


def _parse_hook_name(field: str, hook_name: str | None, head_index: int | None) -> HookPoint:
    if match := re.fullmatch(r"blocks\.(\d+)\.(.+)", hook_name or ""):
        layer, name = int(match[1]), match[2]
        if name in ("hook_resid_pre", "hook_in") and layer:
            return hook_points.Residual(layer - 1)
        if name == "attn.hook_z" and head_index is not None:
            return hook_points.Head(layer, head_index)
        if name in HOOK_POINTS:
            return HOOK_POINTS[name](layer)
    elif match := re.fullmatch(r"[\w.]*\b(?:layers|h)\.(\d+)(?:\.(.+))?", hook_name or ""):
        return (
            hook_points.ModuleOutput(int(match[1]), match[2])
            if match[2]
            else hook_points.Residual(int(match[1]))
        )
    raise ValueError(
        f"The SAE's site, sae.cfg.metadata.{field} = {hook_name!r}, is not a supported hook point. It must be a "
        f"module, such as 'model.layers.20', or 'blocks.20.' followed by one of {', '.join(HOOK_POINTS)}."
    )
