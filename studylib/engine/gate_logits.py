"""The gate over logits that were computed elsewhere, such as in nnsight or TransformerLens."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from studylib.engine.metrics import MetricFunction, validate_metrics
from studylib.engine.records import RecordBuilder, assign_clusters
from studylib.engine.reducer import LogitReducer
from studylib.engine.runs import EditMeasurement
from studylib.engine.targets import Targets
from studylib.evidence.effect import Effect
from studylib.evidence.gate import Gate, InvalidIntervention


def gate_logits(
    clean: ArrayLike,
    edited: ArrayLike,
    choices: ArrayLike,
    answers: ArrayLike,
    *,
    sham: ArrayLike | None = None,
    controls: Sequence[ArrayLike] = (),
    clusters: Sequence[str] | None = None,
    metrics: Mapping[str, MetricFunction] | None = None,
    complete: bool = False,
    name: str = "logits",
    gate: Gate | None = None,
) -> Effect:
    """An effect from final-token logits, each [prompts, vocabulary].

    `choices` holds token ids, for all prompts or for each, and `answers` indexes them. `sham` holds the logits
    under an edit of rounding size at the same site. Half precision is refused without it. A function in `metrics`
    gets the prompts' indices in place of prompts. `complete` marks a patch, ablation or projection.
    """
    base = _parse_logits("clean", clean, None)
    count, rows = len(base), np.arange(len(base))
    ids, right = _parse_choices(choices, answers, *base.shape)
    if clusters is not None and len(clusters) != count:
        raise ValueError(f"There are {len(clusters)} clusters for {count} prompts. Give one for each prompt.")
    # Logits that were cast up from half precision are still exact in it.
    halves = (half for half in (torch.bfloat16, torch.float16) if torch.equal(base, base.to(half).float()))
    dtype = next(halves, torch.float32)
    if dtype != torch.float32 and sham is None:
        raise InvalidIntervention(
            f"The logits have {dtype} precision, in which rounding alone can move them as far as an edit. Run in "
            "float32, or pass sham=, the logits with the edited states scaled by a random 1 +- eps."
        )

    prompt, choice = np.indices(ids.shape).reshape(2, -1)
    targets, names = Targets(right, rows, prompt, choice, prompt, ids.ravel()), list(map(str, rows))
    indices = rows.tolist()
    reducer = LogitReducer(targets, lambda _: base, count, validate_metrics(metrics), indices, names, indices)
    runs = [("edited", edited), ("sham", base if sham is None else sham), *(("control", c) for c in controls)]
    tables = reducer.create_tables(len(runs))
    for run, (label, values) in enumerate(runs):
        reducer.add(tables, np.full(count, run), rows, _parse_logits(label, values, base))
    readouts = reducer.read(tables, [label for label, _ in runs])
    edit, noise, *others = (EditMeasurement(r, r.logit_delta > 0, r.logit_delta) for r in readouts)
    if dtype != torch.float32 and not noise.readout.reach.any():
        raise InvalidIntervention(
            "The sham's logits equal the clean ones, so they show nothing of the noise."
        )
    contents = [
        row.tobytes() for row in np.column_stack([reducer.clean.log_probs, reducer.get_top_logits(), ids])
    ]
    labels = assign_clusters(names, [None] * count if clusters is None else clusters, contents)
    questions = [
        {
            "id": names[i],
            "cluster": labels[i],
            "text": "",
            "choices": tuple(f"token {t}" for t in ids[i]),
            "answer": int(right[i]),
        }
        for i in indices
    ]
    builder = RecordBuilder(questions, reducer, gate or Gate(), torch.finfo(dtype).eps)
    return Effect(name, tuple(builder.build(edit, noise.readout.reach, others)), builder.gate, complete)


def _parse_logits(label: str, values: Any, like: Tensor | None) -> Tensor:
    logits = torch.as_tensor(values).detach().float()
    if logits.ndim != 2 or not logits.numel() or (like is not None and logits.shape != like.shape):
        expected = "[prompts, vocabulary]" if like is None else tuple(like.shape)
        raise ValueError(
            f"The {label} logits have shape {tuple(logits.shape)}, not {expected}. "
            "Take each prompt's last token that is not padding."
        )
    if not logits.isfinite().all():
        raise InvalidIntervention(f"The {label} logits hold NaN or infinity.")
    return logits if like is None else logits.to(like.device)


def _parse_choices(choices: Any, answers: Any, count: int, vocabulary: int) -> tuple[np.ndarray, np.ndarray]:
    ids, right = (torch.as_tensor(values).cpu().numpy() for values in (choices, answers))
    if ids.dtype.kind != "i" or ids.shape[:-1] not in ((), (count,)) or not ids.ndim or ids.shape[-1] < 2:
        raise ValueError(f"choices must be two or more token ids, for all {count} prompts or for each.")
    if ids.min() < 0 or ids.max() >= vocabulary:
        raise ValueError(f"choices must be token ids from 0 to {vocabulary - 1}.")
    if (np.diff(np.sort(ids)) == 0).any():
        raise ValueError("A prompt has identical choices.")
    valid = right.dtype.kind == "i" and right.shape in ((), (count,))
    if not valid or right.min() < 0 or right.max() >= ids.shape[-1]:
        raise ValueError(
            f"answers must index the {ids.shape[-1]} choices, for all {count} prompts or for each."
        )
    return np.tile(ids, (count, 1)) if ids.ndim == 1 else ids, np.broadcast_to(right, (count,))
