"""Cuts a job into batches of bounded memory, and runs them under the journal."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import is_dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch
from tqdm.auto import tqdm

from studylib.engine.batch import PositionSpec, count_common_tokens
from studylib.engine.runs import get_max_logit_rows
from studylib.evidence import store
from studylib.evidence.journal import ACTIVE
from studylib.models.language_model import MODEL_LOCK
from studylib.models.tokenization import TokenizedPrompt

type Prompts = Sequence[TokenizedPrompt]
type Progress = Callable[[float], object]
"""Reports that a further share of the current batch is done."""
type FindEnd = Callable[[Prompts, int, int], int]
"""From the prompts, the index of a batch's first one and the budget of tokens, to the batch's end."""


def run_batches[T](
    work: Callable[[Prompts, int, Progress], Sequence[T]],
    prompts: Prompts,
    find_end: FindEnd,
    budget: int,
    label: str,
    get_key: Callable[[], str | None] = lambda: None,
) -> Iterator[tuple[TokenizedPrompt, T]]:
    """Yield each prompt with its result. Running out of memory halves the budget.

    An active journal keeps each batch under `get_key()`. Its earlier results are reused only if one batch of
    them is computed again with the same outcome.
    """
    journal = ACTIVE.get()
    key = get_key() if journal else None
    finished = journal.read(key) if journal and key else {}
    results: dict[int, T] = {}
    if journal and key and finished:
        earlier = [tokens for tokens in prompts if tokens.index in finished]
        for part, values in islice(_iterate(work, earlier, find_end, budget, label), 1):
            results = {tokens.index: value for tokens, value in zip(part, values, strict=True)}
        if all(_is_close(value, finished[index]) for index, value in results.items()):
            results = finished
        else:
            journal.discard(key)
            journal.write(key, results)
    yield from ((tokens, results[tokens.index]) for tokens in prompts if tokens.index in results)
    remaining = [tokens for tokens in prompts if tokens.index not in results]
    for part, values in _iterate(work, remaining, find_end, budget, label):
        if journal and key:
            journal.write(key, {tokens.index: value for tokens, value in zip(part, values, strict=True)})
        yield from zip(part, values, strict=True)


def _iterate[T](
    work: Callable[[Prompts, int, Progress], Sequence[T]],
    prompts: Prompts,
    find_end: FindEnd,
    budget: int,
    label: str,
) -> Iterator[tuple[Prompts, Sequence[T]]]:
    start, bar_format = 0, "{l_bar}{bar}| [{elapsed}<{remaining}]"
    with tqdm(
        total=len(prompts), desc=label, bar_format=bar_format, delay=2, leave=False, disable=None
    ) as bar:
        while start < len(prompts):
            part = prompts[start : find_end(prompts, start, budget)]
            try:
                with MODEL_LOCK, torch.no_grad():
                    values = work(part, budget, partial(_advance, bar, len(part)))
            except (MemoryError, RuntimeError) as error:
                is_memory = isinstance(
                    error, MemoryError | torch.OutOfMemoryError
                ) or "can't allocate" in str(error)
                if not is_memory or budget == 1:
                    raise
                budget //= 2
                continue
            start += len(part)
            bar.update(start - bar.n)
            yield part, values


def _advance(bar: tqdm, prompt_count: int, share: float) -> None:
    bar.update(0.99 * share * prompt_count)  # rounding must not take it past its total


def _is_close(new: Any, old: Any) -> bool:
    if is_dataclass(new):
        new, old = store.plain(new), store.plain(old)
    if isinstance(new, dict):  # the sham's noise depends on the other prompts of the batch
        return all(_is_close(new[name], old.get(name)) for name in new.keys() - {"noise", "floor"})
    if isinstance(new, list | tuple):
        return len(new) == len(old) and all(map(_is_close, new, old))
    if isinstance(new, float) and isinstance(old, float):
        return math.isclose(new, old, rel_tol=1e-4, abs_tol=1e-4)
    return bool(new == old)


def find_tree_end(
    prompts: Prompts,
    start: int,
    budget: int,
    *,
    specs: Sequence[PositionSpec],
    shared: bool,
    vocabulary_size: int,
) -> int:
    """Estimates the batch's nodes, scored rows and cells. A `vocabulary_size` of 0 means no logits."""
    donor_lists = list({id(spec.donors): spec.donors for spec in specs if spec.donors}.values())
    max_rows = get_max_logit_rows(budget, vocabulary_size) if vocabulary_size else math.inf
    has_groups = any(spec.groups for spec in specs)
    node_count = row_count = sequence_count = max_length = 0
    for end in range(start, len(prompts)):
        tokens = prompts[end]
        donors = [donor_list[tokens.index] for donor_list in donor_lists]
        suffix_lengths = [len(choice) - 1 for choice in tokens.choices if len(choice) > 1]
        common_count = count_common_tokens(tokens, prompts[end - 1]) if end > start and not has_groups else 0
        node_count += len(tokens.ids) - common_count + sum(suffix_lengths)
        node_count += sum(len(donor.ids) - count_common_tokens(donor, tokens) for donor in donors)
        row_count += 1 + sum(suffix_lengths) if tokens.choices else len(tokens.ids)
        sequence_count += max(1, len(suffix_lengths)) + len(donors)
        max_length = max(max_length, tokens.length, *(len(donor.ids) for donor in donors))
        # A long common prefix, such as an image, always has room for some questions after it.
        nodes_fit = (
            node_count <= max(budget, max_length + budget // 4) and sequence_count * max_length <= 64 * budget
        )
        fits = nodes_fit if shared else sequence_count * max_length <= budget
        if end > start and not (fits and row_count <= max_rows):
            return end
    return len(prompts)
