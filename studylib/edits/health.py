"""Whether a dictionary fits the states at its site, compared with those of other layers."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from weakref import WeakSet

import torch

from studylib.edits.dictionary import Dictionary
from studylib.engine.edit import SiteContext
from studylib.engine.plan import Plan
from studylib.engine.subject import Subject
from studylib.models.hook_points import Residual
from studylib.prompts.prompt import Prompt

CHECK_TOKENS = 48  # for the check before a dictionary's first edit
POOR_ERROR, GOOD_ERROR, EXACT_ERROR = 0.8, 0.25, 0.02
MAX_ERROR_RATIO = 0.6


@dataclass(frozen=True)
class Fit:
    """`error` is the squared reconstruction error over the squared norm, and `active` the features on a token."""

    explained_variance: float
    error: float
    active: float


@dataclass(frozen=True, repr=False)
class Health:
    layer: int
    fits: dict[int, Fit]

    @property
    def better_layer(self) -> int | None:
        """A layer that the dictionary reconstructs well, and clearly better than its own."""
        own, best = self.fits[self.layer], min(self.fits, key=lambda layer: self.fits[layer].error)
        return (
            best
            if own.error > EXACT_ERROR
            and self.fits[best].error < min(GOOD_ERROR, MAX_ERROR_RATIO * own.error)
            else None
        )

    def __repr__(self) -> str:
        return "layer  explained variance   error  active\n" + "\n".join(
            f"{layer:>5}  {fit.explained_variance:>18.3f}  {fit.error:>6.3f}  {fit.active:>6.1f}"
            + "  its site" * (layer == self.layer)
            for layer, fit in self.fits.items()
        )


def health(subject: Subject, dictionary: Dictionary, prompts: Sequence[Prompt]) -> Health:
    """How well the dictionary reconstructs a sample of the prompts, at its own layer and at others."""
    plan = Plan(subject.engine, [], subject.encode(list(prompts)[:32]), subject.seed)
    return _measure_health(dictionary, plan, 512)


def require_health(dictionary: Dictionary, context: SiteContext) -> None:
    """Refuses a dictionary that belongs to another layer or model. It runs once for each model."""
    checked = context.model.get_cached("healthy dictionaries", WeakSet)
    if not dictionary.check or dictionary in checked:
        return
    result = _measure_health(dictionary, context, CHECK_TOKENS)
    remedy = f"\n{result}\nIf this is intended, pass check=False to the Dictionary."
    if result.better_layer is not None:
        raise ValueError(
            f"The SAE is on the wrong layer: its hook_name means the output of block {result.layer}, but it fits "
            f"that of block {result.better_layer}. A resid_pre site is the output of the block before.{remedy}"
        )
    if not result.fits[result.layer].error <= POOR_ERROR:
        poor = f"The SAE does not reconstruct this model's states at layer {result.layer}"
        if trained_on := dictionary.sae.cfg.metadata.model_name:
            raise ValueError(
                f"{poor}, so it belongs to another model or site. It names {trained_on}.{remedy}"
            )
        # An untrained dictionary, as tests and baselines use, names no model.
        warnings.warn(f"{poor}: it is untrained, or belongs to another model.", stacklevel=2)
    checked.add(dictionary)


def _measure_health(dictionary: Dictionary, context: SiteContext, token_count: int) -> Health:
    """Attention sinks, whose norm would dominate all other tokens, are left out, and so are repeats."""
    own, layers = dictionary.layer, [dictionary.layer]
    if isinstance(dictionary.point, Residual):  # only there do neighbouring layers resemble each other
        layers = [
            i
            for i in range(max(context.model.layer_count, own + 1))
            if abs(i - own) <= 2 or (i - own) % 6 == 0
        ]
    points = [
        replace(point, layer=layer) for layer in layers for point in (dictionary.source, dictionary.point)
    ]
    states = context.sample_activations(points)
    norms = states[2 * layers.index(own)].norm(dim=-1).cpu()
    keys = states[2 * layers.index(own) + 1].norm(dim=-1).tolist()
    distinct = torch.tensor(list({f"{norm:.4g}": i for i, norm in enumerate(keys)}.values()))
    typical = distinct[norms[distinct] <= 5 * norms.median()]
    rows = typical[torch.linspace(0, len(typical) - 1, min(token_count, len(typical))).long()].to(
        context.device
    )
    fits = {}
    for layer, inputs, outputs in zip(layers, states[::2], states[1::2], strict=True):
        x, y = inputs[rows], outputs[rows]
        error = (dictionary.reconstruct(x) - y).square().sum()
        active = (dictionary.encode(x) != 0).sum(-1).float()
        variance = (y - y.mean(0)).square().sum()
        fits[layer] = Fit(float(1 - error / variance), float(error / y.square().sum()), float(active.mean()))
    return Health(own, fits)
