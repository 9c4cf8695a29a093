"""Lenses: what the answer position's state at each layer says of the answer."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from studylib.engine.gradients import compute_mean_jacobian, compute_mean_margin_gradient
from studylib.engine.runs import get_max_logit_rows
from studylib.engine.subject import Subject
from studylib.evidence.clusters import Audit
from studylib.evidence.lens import LensReading, Spread
from studylib.methods.audit import check_audited, set_answer
from studylib.models.hook_points import parse_hook_points
from studylib.models.language_model import MODEL_LOCK
from studylib.models.positions import Positions
from studylib.models.tokenization import TokenizedPrompt
from studylib.prompts.prompt import Prompt


class LogitLens:
    """head(final_norm(h)), by the model's own modules. Margins compare the choices' first tokens."""

    name = "Logit lens"

    def transport(self, states: Tensor) -> Tensor:
        return states

    def logits(self, subject: Subject, states: Tensor) -> Tensor:
        """[prompts, layers, vocabulary], from the states of all layers, [prompts, layers, width]."""
        subject.engine.get_fallback_reason()  # the self-check comes before any other pass
        with MODEL_LOCK, torch.no_grad():
            logits = subject.engine.model.create_runner().compute_logits(self.transport(states).flatten(0, 1))
        return logits.unflatten(0, states.shape[:2])

    def read(self, subject: Subject, states: Tensor, prompts: Sequence[TokenizedPrompt]) -> Tensor:
        margins = []
        for logits, tokens in zip(self.logits(subject, states), prompts, strict=True):
            others = [choice[0] for choice in tokens.choices]
            if (own := others.pop(tokens.prompt.answer)) in others:
                raise ValueError(
                    f"The choices {tokens.prompt.choices} of prompt {tokens.id!r} begin with the same token, "
                    "so a lens cannot tell them apart. Move what they share to the prompt's `prefill`."
                )
            margins.append(logits[:, own] - logits[:, others].amax(1))
        return torch.stack(margins)


@dataclass(frozen=True, eq=False, repr=False)
class JacobianLens(LogitLens):
    """head(final_norm(J h)), where J[l] is the mean Jacobian of the last block's output by block l's."""

    matrices: Tensor
    positions: str
    model: str
    name = "Jacobian lens"

    @classmethod
    def fit(
        cls, subject: Subject, prompts: Sequence[Prompt], *, positions: Positions = "last"
    ) -> "JacobianLens":
        """Sums over later targets and averages over sources, both at `positions`, and then over prompts.

        It takes `subject.width` backward passes for each batch. slice(16, -1) gives the reference estimator.
        """
        matrices = compute_mean_jacobian(subject.engine, subject.encode(prompts), positions)
        return cls(matrices, str(positions), subject.describe()["model"])

    def save(self, path: str | os.PathLike[str]) -> None:
        save_file({"jacobians": self.matrices}, path, {"positions": self.positions, "model": self.model})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "JacobianLens":
        try:
            with safe_open(path, "pt") as file:
                notes = file.metadata() or {}
                return cls(file.get_tensor("jacobians"), notes["positions"], notes["model"])
        except (SafetensorError, KeyError) as error:
            raise ValueError(f"{path} is not a lens that JacobianLens.save wrote: {error}") from error

    def transport(self, states: Tensor) -> Tensor:
        _check_fits(self.matrices, states)
        return torch.einsum("lij,plj->pli", self.matrices, states.to(self.matrices))

    def __repr__(self) -> str:
        return f"JacobianLens({self.model}, {len(self.matrices)} layers, positions {self.positions})"


@dataclass(frozen=True, eq=False)
class ContrastLens:
    """The cheap form: g[l] . (h - mean h), where g[l] is the mean gradient of one margin. It is in logits."""

    gradients: Tensor
    positive: str
    name = "Jacobian lens, one contrast"

    @classmethod
    def fit(cls, subject: Subject, prompts: Sequence[Prompt], *, positive: str = "yes") -> "ContrastLens":
        """At the answer position. One backward pass for each batch gives every layer."""
        encoded = subject.encode(set_answer(positive, prompts))
        layers = parse_hook_points(range(subject.layers))
        return cls(
            compute_mean_margin_gradient(subject.engine, encoded, layers, "last", lambda g: g.sum(1)),
            positive,
        )

    def read(self, subject: Subject, states: Tensor, prompts: Sequence[TokenizedPrompt]) -> Tensor:
        _check_fits(self.gradients, states)
        if set_answer(self.positive, [prompts[0].prompt])[0].answer != prompts[0].prompt.answer:
            raise ValueError(
                f"The lens was fitted on the margin of {self.positive!r}. Read it with that `positive`."
            )
        return torch.einsum("lj,plj->pl", self.gradients.double(), states.cpu().double())


Lens = LogitLens | ContrastLens


def _check_fits(fitted: Tensor, states: Tensor) -> None:
    if fitted.shape[:2] != states.shape[1:]:
        raise ValueError(
            f"The lens has {len(fitted)} layers of width {fitted.shape[1]}, and the states have the shape "
            f"{tuple(states.shape[1:])}. Fit a lens on this model."
        )


def lens_margins(
    subject: Subject, prompts: Sequence[Prompt], lenses: Sequence[Lens], *, positive: str = "yes"
) -> np.ndarray:
    """The margin of `positive`, as [lenses, prompts, layers]. All the lenses share one pass."""
    encoded = subject.encode(set_answer(positive, prompts))
    engine = subject.engine
    locations = [engine.locate(point) for point in parse_hook_points(range(subject.layers))]
    activations = engine.read_activations(encoded, locations, engine.select_positions("last", encoded))
    step = get_max_logit_rows(engine.get_budget(), subject.layers * engine.tokenizer.vocabulary_size)
    margins = np.zeros((len(lenses), len(encoded), subject.layers))
    while part := list(islice(activations, min(step, 1024))):
        tokens, states = [t for t, _ in part], torch.stack([torch.cat(x) for _, x in part])
        for row, lens in zip(margins, lenses, strict=True):
            row[[t.index for t in tokens]] = lens.read(subject, states, tokens).cpu().numpy()
    for row, lens in zip(margins, lenses, strict=True):
        if isinstance(lens, ContrastLens):
            row -= row.mean(0)
    return margins


def read_lenses(
    subject: Subject, prompts: Sequence[Prompt], audit: Audit, lenses: Sequence[Lens]
) -> list[LensReading]:
    """How far each audited cluster spreads under each lens, and so each lens's commit layer."""
    check_audited(audit, prompts)
    clusters = audit.clusters
    return [
        LensReading(
            lens.name,
            tuple(Spread(c.id, c.flipped, tuple(margins[list(c.rows)].std(0).tolist())) for c in clusters),
        )
        for lens, margins in zip(
            lenses, lens_margins(subject, prompts, lenses, positive=audit.positive), strict=True
        )
    ]
