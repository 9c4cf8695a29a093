"""Which tokens of each rendered prompt an edit changed."""

from dataclasses import dataclass

import numpy as np

from studylib.engine.edit import Edit
from studylib.engine.executor import BatchExecutor
from studylib.engine.measure import BatchMeasurer
from studylib.engine.plan import Plan
from studylib.engine.scheduler import Progress


@dataclass(frozen=True, repr=False)
class Marked:
    """A prompt's tokens, and the norm of the change that each received over all hook points."""

    id: str
    tokens: tuple[str, ...]
    sizes: tuple[float, ...]

    @property
    def edited(self) -> list[int]:
        return np.flatnonzero(self.sizes).tolist()

    def __repr__(self) -> str:
        return "".join(f"[[{t}]]" if size else t for t, size in zip(self.tokens, self.sizes, strict=True))


def highlight_tokens(plan: Plan, edit: Edit) -> list[Marked]:
    def work(executor: BatchExecutor, progress: Progress) -> list[Marked]:
        batch, squares = executor.batch, np.zeros(len(executor.tree))
        for nodes, norms in BatchMeasurer(plan, executor, {}, progress, 1).measure_edits([edit])[1][0].norms:
            squares[nodes] += norms**2
        return [
            Marked(
                tokens.id,
                tuple(plan.engine.tokenizer.tokenizer.batch_decode([[token] for token in tokens.ids])),
                tuple(np.sqrt(squares[batch.get_prompt_nodes(number)]).tolist()),
            )
            for number, tokens in enumerate(batch.prompts)
        ]

    results = plan.engine.map(work, plan.prompts, "tokens", specs=plan.specs, taps=plan.taps)
    return [marked for _, marked in sorted(results, key=lambda pair: pair[0].index)]
