"""Greedy decoding of one batch, in which each prompt has a row for each variant of the edit."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from studylib.engine.batch import PositionSpec
from studylib.engine.edit import Edit
from studylib.engine.executor import get_resume_layer
from studylib.engine.plan import Plan
from studylib.engine.reducer import create_not_finite_error
from studylib.engine.self_check import are_logits_close
from studylib.engine.steps import (
    BoundSite,
    Step,
    create_control_step,
    create_edit_step,
    create_hooks,
    create_sham_step,
)
from studylib.evidence.gate import InvalidIntervention
from studylib.models.runner import Runner, Tap, to_device, wrap_forward
from studylib.models.structure import is_linear, iterate_submodules
from studylib.models.tokenization import TokenizedPrompt

CLEAN, EDITED, SHAM, FIRST_CONTROL = range(4)
GREEDY = {  # whatever the model's own generation settings say
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1.0,
    "encoder_no_repeat_ngram_size": 0,
    "min_length": 0,
    **dict.fromkeys(["min_new_tokens", "stop_strings", "forced_bos_token_id", "forced_eos_token_id"]),
    **dict.fromkeys(
        ["penalty_alpha", "prompt_lookup_num_tokens", "sequence_bias", "exponential_decay_length_penalty"]
    ),
    "use_cache": True,
    "disable_compile": True,
}


def check_decoding(runner: Runner) -> None:
    """A padded row must decode as it would alone with no cache, and every block must see all its tokens."""
    ids = torch.tensor([[5, 6, 7, 8], [0, 0, 9, 10]], device=runner.device)
    with suppress(InvalidIntervention), torch.no_grad():
        with runner.attach({Tap(layer): torch.clone for layer in range(len(runner.blocks))}):
            output = runner.model.generate(
                input_ids=ids,
                attention_mask=(ids > 0).long(),
                **GREEDY,
                max_new_tokens=2,
                eos_token_id=None,
                pad_token_id=0,
                return_dict_in_generate=True,
                output_logits=True,
            )
        alone = runner.run(runner.get_inputs(output.sequences[1:, 2:5].cpu().numpy()), np.array([1, 2]), {})
        if are_logits_close(torch.stack(output.logits)[:, 1], alone, runner.eps):
            return
    raise TypeError(
        f"{runner.name} is not supported in generation: it reads padding, or drops tokens between blocks."
    )


@dataclass
class PaddedLayout:
    """The TokenLayout of one pass, restricted to `rows`. A node is a cell of the flattened, left-padded batch.

    If `is_prefill`, the batch has `column_count` columns of prompt tokens; otherwise one new token a row.
    """

    decoder: "Decoder"
    rows: np.ndarray
    is_prefill: bool
    device: torch.device
    prompt_index: np.ndarray
    position: np.ndarray

    def get_nodes(self, spec: PositionSpec) -> np.ndarray:
        if not self.is_prefill:
            return self.rows
        width = self.decoder.column_count
        prompts = [self.decoder.prompts[i] for i in self.decoder.owner[self.rows]]
        parts = [
            (row + 1) * width - len(t.ids) + spec.positions[t.index]
            for row, t in zip(self.rows, prompts, strict=True)
        ]
        return np.concatenate(parts)

    def read_donors(self, site: BoundSite, nodes: np.ndarray) -> Tensor:
        return torch.cat([self.decoder.donors[site][i] for i in self.decoder.owner[self.rows]])


class Decoder:
    """Row r continues `prompts[owner[r]]` under `variant[r]`. The first rows are the clean ones, in order.

    Until a row diverges from its clean one, both read the same tokens and their logits compare. By row, `reach`
    and `logit_delta` are the largest over those steps, and `squares` sums the squared norms intended and realised.
    """

    def __init__(
        self,
        plan: Plan,
        edit: Edit,
        prompts: Sequence[TokenizedPrompt],
        scope: str,
        directions: Sequence[Tensor],
    ) -> None:
        self.plan, self.edit, self.prompts, self.directions = plan, edit, prompts, directions
        self.runner, self.tokenizer = plan.model.create_runner(), plan.engine.tokenizer.tokenizer
        self.column_count, device = max(len(tokens.ids) for tokens in prompts), plan.device
        sham_count = 1 if self.runner.is_float32 else len(prompts)  # in float32 one sham stands for the batch
        counts = [len(prompts), len(prompts), sham_count, *[len(prompts)] * len(directions[0])]
        self.owner = np.concatenate([np.arange(count) for count in counts])
        self.variant = np.repeat(np.arange(len(counts)), counts)
        self.donors = {site: self._read_donors(site) for site in plan.sites.values() if site.spec.donors}
        self._hooks = [
            self._create_hooks(phase == "prompt") if scope in (phase, "both") else {}
            for phase in ("prompt", "new")
        ]
        self._owner_index, self._step = to_device(self.owner, device), 0
        self.reach, self.logit_delta, self.top_logit = torch.zeros(3, len(self.owner), device=device)
        self.squares = torch.zeros(2, len(self.owner), device=device)
        self._is_active = torch.ones(len(self.owner), dtype=torch.bool, device=device)
        self._is_broken = ~self._is_active
        stop_ids = {
            self.tokenizer.eos_token_id,
            *np.ravel(self.runner.model.generation_config.eos_token_id).tolist(),
        }
        self._stop_ids = torch.tensor(sorted(stop_ids - {None}), dtype=torch.long, device=device)

    def _read_donors(self, site: BoundSite) -> list[Tensor]:
        assert site.spec.donors is not None
        donors = [site.spec.donors[tokens.index] for tokens in self.prompts]
        results = self.plan.engine.read_activations(donors, [site.source], site.spec.donor_positions)
        by_index = {tokens.index: values[0] for tokens, values in results}
        return [by_index[tokens.index] for tokens in self.prompts]

    def _create_hooks(self, is_prefill: bool) -> dict[Tap, Callable[[Tensor], Tensor]]:
        """A control takes the norm that the edit realised in the same pass, in its prompt's edited row."""
        width, device = self.column_count if is_prefill else 1, self.plan.device
        indices, lengths = np.array([(tokens.index, len(tokens.ids)) for tokens in self.prompts])[
            self.owner
        ].T
        positions = (lengths[:, None] + (np.arange(-width, 0) if is_prefill else 0)).ravel()
        edited, sham, controls = (
            PaddedLayout(self, np.flatnonzero(mask), is_prefill, device, np.repeat(indices, width), positions)
            for mask in (self.variant == EDITED, self.variant == SHAM, self.variant >= FIRST_CONTROL)
        )
        steps: list[Step] = []
        realised_norms: dict[Step, Tensor] = {}

        def get_norms(edit_step: Step) -> Tensor:
            return realised_norms[edit_step].repeat(len(self.directions[0]))

        for sites, directions in zip(self.plan.groups[self.edit], self.directions, strict=True):
            edit_step, sham_nodes = create_edit_step(sites, edited), create_edit_step(sites, sham).nodes
            steps += [
                edit_step,
                create_sham_step(edit_step.location, sham_nodes, sham, self.plan.seed, self.runner.eps),
            ]
            if len(directions):
                nodes = create_edit_step(sites, controls).nodes
                rows = directions.index_select(
                    0, to_device(self.variant[nodes // width] - FIRST_CONTROL, device)
                )
                steps.append(
                    create_control_step(sites[0].control_location, nodes, rows, partial(get_norms, edit_step))
                )
        row_indices = {step: to_device(step.nodes // width, device) for step in steps}

        def report(step: Step, norms: Tensor) -> None:
            rows, realised_norms[step] = row_indices[step], norms[1]
            self.squares.index_add_(1, rows, norms.square().where(self._is_active.index_select(0, rows), 0))

        return create_hooks([(step, step.nodes) for step in steps if len(step.nodes)], device, report)

    def decode(self, max_new_tokens: int) -> list[str]:
        """Each row's reply."""

        def apply_hook(tap: Tap, x: Tensor) -> Tensor:
            hook = self._hooks[self._step > 0].get(tap)
            return hook(x) if hook else x

        inputs, insert_features = self._create_inputs()
        hooks = {tap: partial(apply_hook, tap) for phase in self._hooks for tap in phase}
        shared_count = min(
            (get_resume_layer(tap) + 1 for tap in self._hooks[0]), default=len(self.runner.blocks)
        )
        with self.runner.attach(hooks), ExitStack() as stack:
            stack.enter_context(wrap_forward(self.runner.model.get_input_embeddings(), insert_features))
            for block in self.runner.blocks[:shared_count]:
                for module in (module for _, module in iterate_submodules(block) if is_linear(module)):
                    stack.enter_context(wrap_forward(module, self._call_on_clean_rows))
            output = self.runner.model.generate(
                **inputs,
                **GREEDY,
                max_new_tokens=int(max_new_tokens),
                return_dict_in_generate=False,
                pad_token_id=self.tokenizer.pad_token_id or 0,
                eos_token_id=self._stop_ids.tolist() or None,
                logits_processor=[self._compare_logits],
            )[:, self.column_count :]
        for row in self._is_broken.nonzero()[:1, 0].tolist():
            raise create_not_finite_error(self.edit.name, self.prompts[self.owner[row]].id)
        lengths = (torch.isin(output, self._stop_ids).cumsum(1) == 0).sum(1).tolist()
        return [
            self.tokenizer.decode(row[:length]) for row, length in zip(output.tolist(), lengths, strict=True)
        ]

    def _call_on_clean_rows(self, forward: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Before the first edited tensor, a prompt's rows are equal, so its clean row stands for all."""
        if self._step or args or kwargs or x.ndim != 3 or len(x) != len(self.owner):
            return forward(x, *args, **kwargs)
        return forward(x[: len(self.prompts)]).index_select(0, self._owner_index.to(x.device))

    def _create_inputs(self) -> tuple[dict[str, Tensor], Callable[..., Tensor]]:
        """The left-padded inputs, and a wrapper of the embedding that replaces image tokens by their features."""
        padded = [[-1] * (self.column_count - len(tokens.ids)) + list(tokens.ids) for tokens in self.prompts]
        ids = to_device(np.array(padded)[self.owner], self.plan.device)
        inputs = {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long()}
        images = [image for i in self.owner.tolist() if (image := self.prompts[i].image)]
        image_token_mask = ids.eq(self.runner.model.config.image_token_id if images else -1)
        if images and images[0].bidirectional:
            inputs["token_type_ids"] = image_token_mask.long()

        def insert_features(forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
            embeddings = forward(*args, **kwargs)
            if self._step or not images:
                return embeddings
            features = [
                self.plan.engine.tokenizer.images.features(image, self.runner.model) for image in images
            ]
            return embeddings.index_put((image_token_mask,), torch.cat(features).to(embeddings))

        return inputs, insert_features

    def _compare_logits(self, ids: Tensor, logits: Tensor) -> Tensor:
        """Called by `generate` after each pass. Tokens that it forbids have a logit of minus infinity."""
        top = logits.amax(-1)
        self._is_broken |= self._is_active & ~(top + self.squares[1]).isfinite()
        is_comparable = self._is_active & (ids == ids[self._owner_index]).all(1)
        change = (logits - logits[self._owner_index]).nan_to_num_(0, 0, 0)
        low, high = change.amin(-1), change.amax(-1)
        self.reach = self.reach.maximum(is_comparable * (high - low))
        self.logit_delta = self.logit_delta.maximum(is_comparable * high.maximum(-low))
        self.top_logit = self.top_logit.maximum(is_comparable * top.abs())
        self._is_active = self._is_active & (logits.argmax(-1)[:, None] != self._stop_ids).all(1)
        self._step += 1
        return logits
