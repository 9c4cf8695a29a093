"""Reduces logits to a few numbers a row on the device, and those to one readout a prompt on the host."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from studylib.engine.metrics import BUILT_IN_METRICS, MetricFunction, call_metric
from studylib.engine.targets import Targets
from studylib.evidence.gate import InvalidIntervention
from studylib.models.runner import to_device

CPU_CHUNK_ELEMENTS = 2**19  # so that the intermediate tensors stay in the processor's cache
# The statistics of a row: the extreme changes of a log-probability, the log-sum-exp, and one for each metric.
LOWEST_CHANGE, HIGHEST_CHANGE, NORMALIZER, FIRST_METRIC = range(4)


@dataclass(frozen=True)
class Readout:
    """One run, by prompt. `log_probs` is [prompts, choices]. Without choices, `margin` is None."""

    log_probs: np.ndarray
    choice: np.ndarray
    rival: np.ndarray  # the likeliest wrong choice
    margin: np.ndarray | None
    logit_delta: np.ndarray
    reach: np.ndarray
    metrics: dict[str, np.ndarray]


class HostTransfer:
    """Collects device tensors, and writes each to its destination after a single copy to the host."""

    immediate_devices = ("cpu",)  # there, small tensors kept between large ones fragment the heap

    def __init__(self) -> None:
        self._pending: list[tuple[np.ndarray, Any, Tensor]] = []

    def add(self, destination: np.ndarray, index: Any, tensor: Tensor) -> None:
        if tensor.device.type in self.immediate_devices:
            destination[index] = tensor.detach().numpy()
        else:
            self._pending.append((destination, index, tensor.detach()))

    def flush(self) -> None:
        if not self._pending:
            return
        values, start = torch.cat([tensor.flatten() for *_, tensor in self._pending]).cpu().numpy(), 0
        for destination, index, tensor in self._pending:
            destination[index] = values[start : start + tensor.numel()].reshape(tensor.shape)
            start += tensor.numel()
        self._pending = []


@dataclass(frozen=True)
class Tables:
    """Host arrays with one entry for each run: [rows, statistics], [targets], and [user metrics, prompts]."""

    rows: np.ndarray
    tokens: np.ndarray
    user: np.ndarray


class LogitReducer:
    """`compute_clean_logits(rows)` is called again for each run if the batch has more than `max_rows` rows.

    `prompts` are passed to the user's `metrics`, in the order of `indices`, and `ids` name them in errors.
    """

    def __init__(
        self,
        targets: Targets,
        compute_clean_logits: Callable[[np.ndarray], Tensor],
        max_rows: int,
        metrics: Mapping[str, MetricFunction],
        prompts: Sequence[Any],
        ids: Sequence[str],
        indices: Sequence[int],
    ) -> None:
        self.targets, self.max_rows, self.metrics = targets, max_rows, metrics
        self.prompts, self.ids, self._order = prompts, ids, np.argsort(indices)
        self.transfer, self._compute_clean_logits = HostTransfer(), compute_clean_logits
        self._clean_log_probs: Tensor | None = None
        self._top_log_probs = np.zeros(targets.row_count)
        self._clean = Tables(
            np.zeros((1, targets.row_count, FIRST_METRIC + len(BUILT_IN_METRICS))),
            np.zeros((1, len(targets.token))),
            np.zeros((1, len(metrics), len(prompts))),
        )
        for start in range(0, targets.row_count, max_rows):
            rows = np.arange(start, min(start + max_rows, targets.row_count))
            logits = compute_clean_logits(rows)
            log_probs = logits.log_softmax(-1)
            self.transfer.add(self._top_log_probs, rows, log_probs.amax(-1))
            self.add(self._clean, np.zeros_like(rows), rows, logits, log_probs)
            self._clean_log_probs = log_probs if len(rows) == targets.row_count else None
        self.clean: Readout = self.read(self._clean, [None])[0]

    def get_clean_logits(self, rows: np.ndarray) -> Tensor:
        log_probs = self._get_clean_log_probs(rows)
        return log_probs + to_device(
            self._clean.rows[0, rows, NORMALIZER, None].astype(np.float32), log_probs.device
        )

    def _get_clean_log_probs(self, rows: np.ndarray) -> Tensor:
        if self._clean_log_probs is None:
            return self._compute_clean_logits(rows).log_softmax(-1)
        return self._clean_log_probs.index_select(0, to_device(rows, self._clean_log_probs.device))

    def create_tables(self, run_count: int) -> Tables:
        """Every row starts with its clean values, which it keeps if the run cannot change it."""
        return Tables(*(np.repeat(array, run_count, axis=0) for array in vars(self._clean).values()))

    def add(
        self, tables: Tables, runs: np.ndarray, rows: np.ndarray, logits: Tensor, clean: Tensor | None = None
    ) -> None:
        """Reduce `logits[i]`, which is row `rows[i]` in run `runs[i]`. There are at most `max_rows`.

        `clean` holds the clean log-probabilities of `rows`, if the caller has them.
        """
        if clean is None and self._clean_log_probs is None:
            clean = self._get_clean_log_probs(rows)
        size = max(1, CPU_CHUNK_ELEMENTS // logits.shape[1]) if logits.is_cpu else len(logits)
        for start in range(0, len(logits), size):
            part = slice(start, start + size)
            clean_log_probs = self._get_clean_log_probs(rows[part]) if clean is None else clean[part]
            log_probs = clean_log_probs if tables is self._clean else logits[part].log_softmax(-1)
            change = log_probs - clean_log_probs
            statistics = [change.amin(-1), change.amax(-1), logits[part, 0] - log_probs[:, 0]]
            statistics += [metric.reduce_rows(log_probs, clean_log_probs) for metric in BUILT_IN_METRICS]
            self.transfer.add(tables.rows, (runs[part], rows[part]), torch.stack(statistics, dim=1))
            index, target = self.targets.find_targets(rows[part])
            cells = to_device(index * logits.shape[1] + self.targets.token[target], logits.device)
            selected = log_probs.flatten().index_select(0, cells)
            self.transfer.add(tables.tokens, (runs[part][index], target), selected)
        for run in np.unique(runs) if self.metrics else ():
            self._add_user_metrics(tables.user[run], np.where(runs == run, rows, -1), logits)

    def _add_user_metrics(self, destination: np.ndarray, rows: np.ndarray, logits: Tensor) -> None:
        index = np.full(self.targets.row_count + 1, -1)
        index[rows] = np.arange(len(rows))
        index = index[self.targets.last_rows]  # by prompt, its row of `logits`
        numbers = self._order[index[self._order] >= 0]
        for i, (name, function) in enumerate(self.metrics.items() if len(numbers) else ()):
            selected = logits.index_select(0, to_device(index[numbers], logits.device))
            values = call_metric(
                name, function, selected, [self.prompts[n] for n in numbers], self.ids[numbers[0]]
            )
            self.transfer.add(destination, (i, numbers), values)

    def read(self, tables: Tables, names: Sequence[str | None]) -> list[Readout]:
        """Copy the pending values to the host. `names` names each run in errors, with None for the clean one."""
        self.transfer.flush()
        targets, prompts = self.targets, np.arange(len(self.prompts))
        low, high = tables.rows[..., LOWEST_CHANGE], tables.rows[..., HIGHEST_CHANGE]
        with np.errstate(invalid="ignore"):
            log_probs = targets.compute_choice_log_probs(tables.tokens)
            metrics = {
                metric.name: metric.aggregate(targets, tables.rows[..., FIRST_METRIC + i], tables.tokens)
                for i, metric in enumerate(BUILT_IN_METRICS)
            }
            if targets.has_choices:
                others = log_probs.copy()
                others[:, prompts, targets.answers] = -np.inf
                rivals, choices = others.argmax(-1), log_probs.argmax(-1)
                margins = log_probs[:, prompts, targets.answers] - others.max(-1)
                clean_rivals = rivals[0] if names[0] is None else self.clean.rival
                # Only the answer and its best rival, before or after the edit, decide the margin.
                is_deciding = rivals[..., None] == np.arange(log_probs.shape[-1])
                is_deciding[:, prompts, targets.answers] = is_deciding[:, prompts, clean_rivals] = True
                is_used = is_deciding.copy()
                for prompt, shorter, longer in targets.extensions:
                    is_used[:, prompt, longer] |= is_deciding[:, prompt, shorter]
                reach = targets.sum_rows_of_choices(high - low, is_used)
            else:
                margins, (rivals, choices) = None, np.full((2, *log_probs.shape[:2]), -1)
                earlier = np.maximum.reduceat((high - low)[:, targets.row], targets.choice_starts, axis=1)
                reach = np.maximum(earlier, (high - low)[:, targets.last_rows])
            totals = reach + sum(metrics.values()) + (0 if margins is None else margins)
        for run, number in np.argwhere(~np.isfinite(totals))[:1].tolist():
            raise create_not_finite_error(names[run], self.ids[number])
        for run, metric, number in np.argwhere(~np.isfinite(tables.user))[:1].tolist():
            raise ValueError(
                f"The metric {list(self.metrics)[metric]!r} returned NaN or infinity on prompt "
                f"{self.ids[number]!r}, under {names[run] or 'no edit'}."
            )
        metrics |= {name: tables.user[:, i] for i, name in enumerate(self.metrics)}
        offset = tables.rows[..., NORMALIZER] - self._clean.rows[..., NORMALIZER]
        logit_delta = np.maximum(np.abs(low + offset), np.abs(high + offset))[:, targets.last_rows]
        return [
            Readout(
                log_probs[run],
                choices[run],
                rivals[run],
                None if margins is None else margins[run],
                logit_delta[run],
                reach[run],
                {name: values[run] for name, values in metrics.items()},
            )
            for run in range(len(names))
        ]

    def differentiate_margins(self) -> np.ndarray:
        """By target, the gradient of the sum of the clean margins, each against its clean rival."""
        choices = np.arange(self.clean.log_probs.shape[1])
        signs = 1.0 * (choices == self.targets.answers[:, None]) - (choices == self.clean.rival[:, None])
        return self.targets.differentiate_choices(self._clean.tokens, signs)

    def get_top_logits(self) -> np.ndarray:
        return (self._top_log_probs + self._clean.rows[0, :, NORMALIZER])[self.targets.last_rows]

    def compute_choice_mass(self) -> np.ndarray:
        """The clean probability of beginning any choice, over that of the likeliest token."""
        targets = self.targets
        if not targets.has_choices:
            return np.ones(len(self.prompts))
        starts = targets.choice_starts
        starts = starts[
            np.unique((targets.prompt[starts] << 32) + targets.token[starts], return_index=True)[1]
        ]
        top_log_probs = self._top_log_probs[targets.row[starts]]
        return np.bincount(targets.prompt[starts], np.exp(self._clean.tokens[0, starts] - top_log_probs))


def create_not_finite_error(run_name: str | None, prompt_id: str) -> Exception:
    if run_name is None:
        return ValueError(
            f"The model's logits on prompt {prompt_id!r} hold NaN or infinity before any edit. "
            "Check its weights and dtype."
        )
    return InvalidIntervention(
        f"{run_name} gives NaN or infinity on prompt {prompt_id!r}. Use a smaller edit or a wider dtype."
    )
