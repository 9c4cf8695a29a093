"""A model with its tokenizer: from tokenized prompts to one executor for each batch."""

import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from torch import Tensor

from studylib.engine.batch import Batch, PositionSpec
from studylib.engine.executor import BatchExecutor
from studylib.engine.runs import LOGITS_PER_TOKEN
from studylib.engine.scheduler import Progress, Prompts, find_tree_end, run_batches
from studylib.engine.self_check import check_images, check_prefix_sharing
from studylib.fingerprint import compute_fingerprint, compute_source_fingerprint
from studylib.models.hook_points import HookPoint, Location
from studylib.models.language_model import LanguageModel
from studylib.models.positions import Positions, freeze_positions, get_per_prompt_positions, select_positions
from studylib.models.runner import Tap
from studylib.models.tokenization import PromptTokenizer, TokenizedPrompt

CPU_BATCH_TOKENS = 1024


class Engine:
    def __init__(self, model: LanguageModel, tokenizer: PromptTokenizer, batch_tokens: int | None) -> None:
        if batch_tokens is not None and batch_tokens < 1:
            raise ValueError(f"batch_tokens must be at least 1, not {batch_tokens}.")
        self.model, self.tokenizer, self.batch_tokens = model, tokenizer, batch_tokens

    def encode(self, prompts: Iterable[Any]) -> list[TokenizedPrompt]:
        """Every public call starts here, so this is where the caches are validated."""
        self.model.validate_cache()
        return self.tokenizer.encode(prompts)

    def get_fallback_reason(self) -> str | None:
        """Why this model takes the plain pass, or None if prefix sharing reproduces it."""

        def check() -> str | None:
            with torch.no_grad():
                reason = check_prefix_sharing(self.model.create_runner(), self.tokenizer)
            if reason:
                warnings.warn(
                    f"{self.model.name} takes the slower plain pass, because {reason}.", stacklevel=2
                )
            return reason

        return self.model.get_cached("fallback reason", check)

    def run_self_checks(self, prompts: Prompts) -> bool:
        """Run those that these prompts are the first to need. Returns whether prefixes are shared."""
        shared = self.get_fallback_reason() is None
        if tokens := next((t for t in prompts if t.image), None):
            with torch.no_grad():
                self.model.get_cached(
                    "images", lambda: check_images(self.model, self.tokenizer, tokens, shared=shared)
                )
        return shared

    def get_budget(self) -> int:
        """Tokens in a pass. On a GPU, as many as fit in half the free memory, with their keys, values and logits."""
        model = self.model
        if self.batch_tokens or model.device.type != "cuda":
            return self.batch_tokens or CPU_BATCH_TOKENS
        reusable = torch.cuda.memory_reserved(model.device) - torch.cuda.memory_allocated(model.device)
        token_bytes = 4 * (model.width * (3 * model.layer_count + 64) + 8 * LOGITS_PER_TOKEN)
        return int(
            np.clip((torch.cuda.mem_get_info(model.device)[0] + reusable) // (2 * token_bytes), 256, 16384)
        )

    def locate(self, point: HookPoint) -> Location:
        reason, location = self.get_fallback_reason(), self.model.locate(point)
        if reason and location.tap.side not in ("input", "output"):
            raise ValueError(
                f"No hook point {point}: {self.model.name} takes the plain pass, because {reason}."
            )
        return location

    def select_positions(
        self, positions: Positions, prompts: Prompts, *, sort: bool = True
    ) -> list[np.ndarray]:
        """For each of all the prompts of a call, its token indices: ascending, or as they were listed."""
        positions = freeze_positions(positions)
        check_count("sets of positions", get_per_prompt_positions(positions), prompts)
        selected = [select_positions(positions, tokens, self.tokenizer) for tokens in prompts]
        return list(map(np.unique, selected)) if sort else selected

    def compute_journal_key(self, prompts: Prompts, inputs: object) -> str | None:
        """`inputs` is all that a result depends on besides the model and the prompts; None if that is opaque."""
        model = self.model
        settings = model.precision, self.batch_tokens, version("torch"), version("transformers")
        parts = compute_source_fingerprint(), settings, model.module, prompts, inputs
        return None if inputs is None else compute_fingerprint(parts)

    def map[T](
        self,
        work: Callable[[BatchExecutor, Progress], Sequence[T]],
        prompts: Prompts,
        label: str,
        *,
        specs: Sequence[PositionSpec] = (),
        taps: Collection[Tap] = (),
        logits: bool = True,
        journal_inputs: object = None,
    ) -> Iterator[tuple[TokenizedPrompt, T]]:
        """Each prompt with its part of the result of `work`, with similar prompts in one batch."""
        shared, model = self.run_self_checks(prompts), self.model

        def run(part: Prompts, budget: int, progress: Progress) -> Sequence[T]:
            batch = Batch(part, specs, model.image_token, shared=shared)
            images = self.tokenizer.images
            return work(
                BatchExecutor(model.create_runner(), images, batch, taps, budget, resumable=logits), progress
            )

        ordered = sorted(prompts, key=lambda t: t.key if shared else (t.key[0], t.length))
        vocabulary_size = self.tokenizer.vocabulary_size if logits else 0
        find_end = partial(find_tree_end, specs=specs, shared=shared, vocabulary_size=vocabulary_size)
        get_key = partial(self.compute_journal_key, ordered, journal_inputs)
        return run_batches(run, ordered, find_end, self.get_budget(), label, get_key)

    def read_activations(
        self, prompts: Prompts, locations: Sequence[Location], positions: Sequence[np.ndarray]
    ) -> Iterator[tuple[TokenizedPrompt, list[Tensor]]]:
        """Each prompt with its clean float32 activations, [tokens, width] for each location."""

        def work(executor: BatchExecutor, _: Progress) -> list[list[Tensor]]:
            batch = executor.batch
            nodes = [batch.get_prompt_nodes(i)[positions[t.index]] for i, t in enumerate(batch.prompts)]
            values = [executor.read_clean(location, np.concatenate(nodes)) for location in locations]
            if not torch.stack([x.isfinite().all() for x in values]).all():
                raise ValueError("The model's states hold NaN or infinity. Check its weights and dtype.")
            return list(
                map(list, zip(*(x.split([len(part) for part in nodes]) for x in values), strict=True))
            )

        return self.map(work, prompts, "states", taps={location.tap for location in locations}, logits=False)


def check_count(name: str, entries: Sequence[Any] | None, prompts: Prompts) -> None:
    if entries is not None and len(entries) != len(prompts):
        raise ValueError(
            f"There are {len(entries)} {name} for {len(prompts)} prompts. Give one for each prompt."
        )
