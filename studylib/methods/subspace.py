"""The check for the subspace illusion (Makelov et al., 2023)."""

from collections.abc import Sequence

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from studylib.edits.vectors import copy_finite, patch
from studylib.engine.subject import Prompts, Subject
from studylib.evidence.subspace import SubspaceCheck
from studylib.methods.grid import Metrics, validate_metric
from studylib.models.hook_points import MLPHidden
from studylib.models.language_model import MODEL_LOCK
from studylib.models.positions import Positions
from studylib.prompts.prompt import Prompt

RANK_TOLERANCE = 1e-5  # a singular value below this share of the largest counts as zero
CHUNK_ROWS = 1024


def check_subspace(
    subject: Subject,
    point: MLPHidden,
    direction: ArrayLike,
    prompts: Prompts,
    donors: Sequence[Prompt],
    *,
    positions: Positions = "last",
    metric: str = "margin",
    controls: int = 20,
    metrics: Metrics = None,
) -> SubspaceCheck:
    """Patches along `direction`, and along its projection on the row space of the MLP's output matrix.

    A patch along v reads (donor - x) . v and writes W v. With a part in the null space of W, it can read
    information that the MLP never passes on, and write it along a direction that the MLP never uses.
    """
    if not isinstance(point, MLPHidden):
        raise TypeError(f"point must be an MLPHidden(layer), not {point!r}.")
    validate_metric(metric, metrics, subject.encode(prompts))
    edit, vector = patch(point, donors, positions=positions, direction=direction), copy_finite("", direction)
    if vector.numel() != (width := subject.engine.locate(point).width):
        raise ValueError(f"direction has shape {tuple(vector.shape)}, but {point} has width {width}.")
    basis, singular_values, _ = torch.linalg.svd(_read_output_matrix(subject, point), full_matrices=False)
    basis, unit = basis[:, singular_values > RANK_TOLERANCE * singular_values[0]], vector.flatten().double()
    projection = basis @ (basis.T @ (unit := unit / unit.norm()))
    if projection.norm() < RANK_TOLERANCE:
        raise ValueError(
            f"direction lies in the null space of the output matrix at {point}: its patch is a no-op."
        )
    edits = [edit, *(patch(point, donors, positions=positions, direction=d) for d in (projection, None))]
    effects = subject.compare(edits, prompts, controls=controls, metrics=metrics, direct=False)
    return SubspaceCheck(metric, float((unit - projection).norm()), *effects)


def _read_output_matrix(subject: Subject, point: MLPHidden) -> Tensor:
    """[hidden units, width], from the module's outputs, so that its weight layout and any adapter count."""
    model, location = subject.engine.model, subject.engine.locate(point)
    with MODEL_LOCK, torch.no_grad():
        runner = model.create_runner()
        module = runner.blocks[point.layer].get_submodule(location.tap.module)
        dtype = torch.float32 if runner.is_float32 else model.module.dtype
        rows = []
        for indices in torch.arange(location.width).split(CHUNK_ROWS):
            inputs = torch.nn.functional.one_hot(indices, location.width).to(runner.device, dtype)
            rows.append((module(inputs).double() - module(0 * inputs[:1]).double()).cpu())
    return torch.cat(rows)
