"""Backward passes through the stock model, over only the tokens at and after the selected positions."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from studylib.engine.batch import PositionSpec
from studylib.engine.engine import Engine
from studylib.engine.executor import BatchExecutor, Run
from studylib.engine.runs import create_reducer
from studylib.engine.scheduler import Progress, Prompts
from studylib.engine.steps import create_constant_step
from studylib.models.hook_points import HookPoint, Location, Residual
from studylib.models.positions import Positions
from studylib.models.runner import to_device


class Tape:
    """A differentiable pass that adds a zero tensor at each location, so that its gradient can be taken."""

    def __init__(self, executor: BatchExecutor, spec: PositionSpec, locations: Sequence[Location]) -> None:
        self.executor, self.spec, self.nodes = executor, spec, executor.get_nodes(spec)
        shapes = [(len(self.nodes), location.width) for location in locations]
        self.inputs = [torch.zeros(shape, device=executor.device, requires_grad=True) for shape in shapes]
        steps = [
            create_constant_step(location, self.nodes, x)
            for location, x in zip(locations, self.inputs, strict=True)
        ]
        self.run = Run("gradients", steps)

    def _forward(self, output_nodes: np.ndarray) -> tuple[np.ndarray, Tensor]:
        runs = [(self.run, self.executor.get_affected_nodes(self.run))]
        return self.executor.run_together(runs, output_nodes, lambda *_: None)[0]

    def compute_margin_gradient(self) -> Tensor:
        """Of the sum of the prompts' margins, each against its clean rival: [locations, nodes, width]."""
        executor, targets = self.executor, self.executor.batch.targets
        weights = create_reducer(executor, {}).differentiate_margins()
        with torch.enable_grad():
            rows, states = self._forward(executor.batch.scored_nodes)
            index, target = targets.find_targets(rows)
            log_probs = executor.runner.compute_logits(states).log_softmax(-1)
            selected = log_probs[
                to_device(index, executor.device), to_device(targets.token[target], executor.device)
            ]
        return torch.stack(torch.autograd.grad(selected, self.inputs, selected.new_tensor(weights[target])))

    def compute_jacobian(self) -> Tensor:
        """Of each prompt's mean last-block output at the nodes, by each location: [locations, width, width]."""
        batch, weights = self.executor.batch, np.zeros(len(self.executor.tree))
        for number, tokens in enumerate(batch.prompts):
            nodes = batch.get_prompt_nodes(number)[self.spec.positions[tokens.index]]
            weights[nodes] += 1 / len(nodes)
        with torch.enable_grad():
            states = self._forward(self.nodes)[1].float()
            outputs = (states * states.new_tensor(weights[self.nodes])[:, None]).sum(0).unbind()
        rows = [torch.stack(torch.autograd.grad(y, self.inputs, retain_graph=True)).sum(1) for y in outputs]
        return torch.stack(rows, dim=1)


def _average_over_prompts(
    engine: Engine,
    prompts: Prompts,
    points: Sequence[HookPoint],
    sources: Sequence[Location],
    positions: Positions,
    compute_total: Callable[[Tape], Tensor],
) -> Tensor:
    locations, is_global = list(map(engine.locate, points)), isinstance(positions, str) and positions == "all"
    spec = PositionSpec(
        engine.select_positions(positions, prompts), is_global=is_global, covers_choices=is_global
    )
    for tokens in prompts:
        if not len(spec.positions[tokens.index]):
            raise ValueError(f"Prompt {tokens.id!r} has no token at the positions {positions}.")

    def work(executor: BatchExecutor, _: Progress) -> list[Tensor | int]:
        return [
            compute_total(Tape(executor, spec, locations)).cpu(),
            *[0] * (len(executor.batch.prompts) - 1),
        ]

    with torch.inference_mode(False):
        taps = {location.tap for location in (locations[0], *sources)}
        parts = engine.map(work, prompts, "gradients", specs=[spec], taps=taps)
        mean = torch.as_tensor(sum(part for _, part in parts if isinstance(part, Tensor))) / len(prompts)
    if not mean.isfinite().all():
        raise ValueError("The model's gradients hold NaN or infinity. Use float32 or bfloat16.")
    return mean


def compute_mean_margin_gradient(
    engine: Engine,
    prompts: Prompts,
    points: Sequence[HookPoint],
    positions: Positions,
    reduce: Callable[..., Tensor],
    sources: Sequence[HookPoint] = (),
) -> Tensor:
    """The mean over prompts of `reduce(gradients, *activations)`, with one backward pass for each batch.

    `gradients` is the margin's, [points, tokens, width], and each of `sources` adds its clean activations.
    `reduce` must be a sum over tokens that is linear in the gradient, because a token that several prompts
    share comes once, with the sum of their gradients. `points` are in execution order.
    """
    if tokens := next((t for t in prompts if not t.choices), None):
        raise ValueError(f"Prompt {tokens.id!r} has no choices, so it has no margin to differentiate.")
    locations = list(map(engine.locate, sources))

    def compute_total(tape: Tape) -> Tensor:
        return reduce(
            tape.compute_margin_gradient(), *(tape.executor.read_clean(x, tape.nodes) for x in locations)
        )

    return _average_over_prompts(engine, prompts, points, locations, positions, compute_total)


def compute_mean_jacobian(engine: Engine, prompts: Prompts, positions: Positions) -> Tensor:
    """J[l] = mean over prompts and positions s of the sum over positions t of d h_last[t] / d h_l[s].

    Both s and t range over `positions`. It costs one backward pass a batch for each dimension.
    """
    points = [Residual(layer) for layer in range(engine.model.layer_count)]
    return _average_over_prompts(engine, prompts, points, (), positions, Tape.compute_jacobian)
