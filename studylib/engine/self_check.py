"""On first use, the engine's passes are compared with the model's own forward pass under a plain hook."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from studylib.engine.batch import Batch
from studylib.engine.executor import BatchExecutor, Run
from studylib.engine.steps import Read, Step
from studylib.models.hook_points import Location
from studylib.models.images import TEXT_INPUTS, Images
from studylib.models.language_model import LanguageModel
from studylib.models.runner import Runner, Tap, get_first_tensor, replace_first_tensor, wrap_forward
from studylib.models.tokenization import PromptTokenizer, TokenizedPrompt
from studylib.prompts.prompt import Prompt

EDITED_POSITION = 3


def check_prefix_sharing(runner: Runner, tokenizer: PromptTokenizer) -> str | None:
    """Why prefix sharing would be wrong for this model, if it would. Raises if the plain pass is wrong too."""
    ids = np.random.default_rng(0).integers(min(tokenizer.vocabulary_size, 1000), size=(2, 6))
    ids[1, :2] = ids[0, :2]
    rows = ids[0].tolist(), ids[1, :5].tolist()
    prompts = [TokenizedPrompt(i, Prompt(""), "", tuple(row), ((0,), (1,))) for i, row in enumerate(rows)]
    layers = sorted({0, (len(runner.blocks) - 1) * 2 // 3})
    expected = _run_with_plain_hooks(runner, ids, layers)
    if not expected.isfinite().all():
        raise ValueError(
            f"{runner.name} gives NaN or infinite logits before any edit. Check its weights and dtype."
        )

    def reverse(location: Location, read: Read) -> Tensor:
        return read(location).flip(-1)

    def reproduces(shared: bool) -> bool:
        batch = Batch(prompts, (), None, shared=shared)
        locations = [
            Location(Tap(layer, width=runner.model.config.get_text_config().hidden_size)) for layer in layers
        ]
        executor = BatchExecutor(
            runner, tokenizer.images, batch, [x.tap for x in locations], 1024, resumable=True
        )
        nodes = np.sort(batch.tree.node[:, EDITED_POSITION])
        runs = [Run("", [Step(location, nodes, partial(reverse, location))]) for location in locations]
        pairs = [(run, executor.get_affected_nodes(run)) for run in runs]
        states = [executor.final_states]
        for group in [pairs] if executor.is_sparse else [[pair] for pair in pairs]:
            states += [x for _, x in executor.run_together(group, batch.scored_nodes, lambda *_: None)]
        logits = runner.compute_logits(torch.cat(states)).unflatten(0, (-1, 2))
        return are_logits_close(logits[:, batch.targets.last_rows.tolist()], expected, runner.eps)

    try:
        if getattr(runner.model.config.get_text_config(), "attn_temperature_tuning", False):
            reason = "its attention temperature follows a token's row, not its position"  # from row 8,192 on
        elif reproduces(shared=True):
            return None
        else:
            reason = "sharing prefixes or resuming at a layer changes its logits"
    except (TypeError, ValueError, AttributeError, LookupError, RuntimeError) as error:
        reason = f"it cannot run as a packed tree ({error})"
    if not reproduces(shared=False):
        raise TypeError(
            f"{runner.name} is not supported: it is not a causal decoder whose blocks can be edited."
        )
    return reason


def _run_with_plain_hooks(runner: Runner, ids: np.ndarray, layers: list[int]) -> Tensor:
    """Logits of both sequences, clean and with the edit at each layer: [1 + layers, 2, vocabulary]."""

    def hook(rows: slice, module: Any, inputs: Any, output: Any) -> Any:
        hidden = get_first_tensor(output).clone()
        hidden[rows, EDITED_POSITION] += hidden[rows, EDITED_POSITION].flip(-1)
        return replace_first_tensor(output, hidden)

    with ExitStack() as stack:
        for i, layer in enumerate(layers, 1):
            stack.enter_context(
                runner.blocks[layer].register_forward_hook(partial(hook, slice(2 * i, 2 * i + 2)))
            )
        try:
            logits = runner.model(
                **runner.get_inputs(np.tile(ids, (1 + len(layers), 1))), use_cache=False
            ).logits
        except IndexError as error:
            raise TypeError(
                f"{runner.name} is not supported: it has no single residual stream to edit."
            ) from error
    return logits.unflatten(0, (-1, 2))[:, [0, 1], [5, 4]].to(runner.device, torch.float32)


def create_stock_inputs(
    runner: Runner, images: Images, ids: np.ndarray, sources: list[Any]
) -> dict[str, Tensor]:
    """The inputs of unpadded sequences, with the pixels of `sources`, so that the vision encoder runs too."""
    inputs = runner.get_inputs(ids)
    for image in filter(None, sources):
        processed = images.inputs(image.source, images.processor.image_token, runner.model)
        for name in processed.keys() - TEXT_INPUTS:
            inputs[name] = torch.cat([inputs[name], processed[name]]) if name in inputs else processed[name]
        for name in processed.keys() & {"token_type_ids", "mm_token_type_ids"}:
            inputs[name] = (inputs["input_ids"] == runner.model.config.image_token_id).long()
    return inputs


def check_images(
    model: LanguageModel, tokenizer: PromptTokenizer, tokens: TokenizedPrompt, *, shared: bool
) -> None:
    """One prompt with an image must give what the model gives when it is passed the pixels."""
    runner, batch = model.create_runner(), Batch([tokens], (), model.image_token, shared=shared)
    inputs = create_stock_inputs(runner, tokenizer.images, np.array([tokens.ids]), [tokens.image])
    with ExitStack() as stack:
        if (encoder := runner.model.get_encoder(modality="image")) is not runner.model:
            stack.enter_context(wrap_forward(encoder, partial(_call_memoized, [])))
        expected = runner.run(inputs, np.array([len(tokens.ids) - 1]), {})
        states = BatchExecutor(runner, tokenizer.images, batch, (), 1, resumable=True).final_states
    if not are_logits_close(
        runner.compute_logits(states[batch.targets.last_rows.tolist()]), expected, runner.eps
    ):
        raise TypeError(
            f"{model.name} is not supported with images: it does more than insert their features as tokens."
        )


def _call_memoized(memo: list[Any], forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Avoids a second run of the vision encoder on the same tensors."""
    tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
    if not (memo and len(tensors) == len(memo[0]) and all(map(torch.equal, tensors, memo[0]))):
        memo[:] = tensors, forward(*args, **kwargs)
    return copy.copy(memo[1])


def are_logits_close(actual: Tensor, expected: Tensor, eps: float) -> bool:
    error = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
    outlier_count = int((error > max(1e-4, 12 * eps)).sum())
    # In half precision, rounding can route one token of a mixture of experts to another expert.
    return bool(error.isfinite().all()) and outlier_count <= (eps > 2e-4 and error.numel() >= 6)
