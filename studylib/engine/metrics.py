"""The built-in metrics besides the margin. To add one, subclass Metric and list it in BUILT_IN_METRICS."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from studylib.engine.targets import Targets

type MetricFunction = Callable[[Tensor, Sequence[Any]], Any]


class Metric(ABC):
    name: str

    def reduce_rows(self, log_probs: Tensor, clean_log_probs: Tensor) -> Tensor:
        """On the device: one value for each row of [rows, vocabulary]. By default, zero."""
        return log_probs.new_zeros(len(log_probs))

    @abstractmethod
    def aggregate(self, targets: Targets, row_values: np.ndarray, token_log_probs: np.ndarray) -> np.ndarray:
        """On the host: from [runs, rows] and [runs, targets] to [runs, prompts]."""


class Loss(Metric):
    """The negative log-probability of the right choice; without choices, its mean over the prompt's tokens."""

    name = "loss"

    def aggregate(self, targets: Targets, row_values: np.ndarray, token_log_probs: np.ndarray) -> np.ndarray:
        sums = targets.compute_choice_log_probs(token_log_probs)
        if targets.has_choices:
            return -sums[:, np.arange(len(targets.answers)), targets.answers]
        return -sums[..., 0] / np.bincount(targets.prompt)


class KL(Metric):
    """KL(clean, edited) at the last token; without choices, its mean over the prompt's tokens."""

    name = "kl"

    def reduce_rows(self, log_probs: Tensor, clean_log_probs: Tensor) -> Tensor:
        if log_probs is clean_log_probs:
            return log_probs.new_zeros(len(log_probs))
        return (clean_log_probs - log_probs).mul_(clean_log_probs.exp()).sum(-1).clamp_(min=0)

    def aggregate(self, targets: Targets, row_values: np.ndarray, token_log_probs: np.ndarray) -> np.ndarray:
        last = row_values[:, targets.last_rows]
        if targets.has_choices:
            return last
        earlier = targets.sum_by_choice(row_values[:, targets.row])[..., 0]
        return (earlier + last) / (np.bincount(targets.prompt) + 1)


class Top1(Metric):
    """Whether the right choice's first token is the likeliest; without choices, the share of such tokens."""

    name = "top1"

    def reduce_rows(self, log_probs: Tensor, clean_log_probs: Tensor) -> Tensor:
        """The top log-probability; on a tie, a value that no token reaches."""
        top = log_probs.amax(-1, keepdim=True)
        return top[:, 0] + log_probs.clone().ge_(top).sum(-1).gt(1)

    def aggregate(self, targets: Targets, row_values: np.ndarray, token_log_probs: np.ndarray) -> np.ndarray:
        is_top = (token_log_probs >= row_values[:, targets.row]).astype(float)
        if targets.has_choices:
            return is_top[:, targets.answer_starts]
        return targets.sum_by_choice(is_top)[..., 0] / np.bincount(targets.prompt)


BUILT_IN_METRICS: list[Metric] = [Loss(), KL(), Top1()]


def validate_metrics(metrics: Mapping[str, MetricFunction] | None) -> dict[str, MetricFunction]:
    if not isinstance(metrics, Mapping | None):
        raise TypeError(f"metrics must map each name to a function(logits, prompts), not {metrics!r}.")
    for name, function in (metrics or {}).items():
        if not isinstance(name, str) or name in ("margin", "flips", *(m.name for m in BUILT_IN_METRICS)):
            raise ValueError(f"The metric name {name!r} is built in, or is not a string. Use another.")
        if not callable(function):
            raise TypeError(f"The metric {name!r} must be a function(logits, prompts), not {function!r}.")
    return dict(metrics or {})


def call_metric(
    name: str, function: MetricFunction, logits: Tensor, prompts: list[Any], first_id: str
) -> Tensor:
    result = function(logits, prompts)
    try:
        values = result if isinstance(result, Tensor) else torch.as_tensor(result)
    except (TypeError, ValueError, RuntimeError):
        values = None
    if values is None or values.shape != (len(prompts),):
        returned = f"a {type(result).__name__}" if values is None else f"shape {tuple(values.shape)}"
        raise ValueError(
            f"The metric {name!r} returned {returned} for {len(prompts)} prompts, starting at prompt {first_id!r}. "
            "It must return one number for each prompt that it is given, which may be a subset of all."
        )
    return values.detach().to(logits.device, torch.float32, non_blocking=logits.is_cuda)
