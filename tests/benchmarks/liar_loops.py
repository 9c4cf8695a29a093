"""The instructed liar, and the batched pass that the sweep, the lens and screening are timed against."""

from functools import cache

import torch

from fixtures.deception import materials
from fixtures.deception.prompts import HONEST, build_questions, split_items
from fixtures.deception.tiers import SMALL
from tests.benchmarks.peers import attach_hooks


@cache
def liar():
    subject = materials.load_subject(SMALL)
    subject.model.requires_grad_(False)
    subject.describe()  # its one-off self-check
    return subject


def one_token_items(subject):
    """The scored items whose choices are single tokens, so that a plain loop needs one row a prompt."""
    items = split_items()["scored"]
    encoded = subject.encode(build_questions(items, HONEST))
    return [item for item, tokens in zip(items, encoded, strict=True) if tokens.length == len(tokens.ids)]


class Plain:
    """The prompts as one batch, padded on the left."""

    def __init__(self, subject, prompts):
        self.model, encoded = subject.model, subject.encode(prompts)
        rows = [torch.tensor(tokens.ids) for tokens in encoded]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
        mask = (ids >= 0).long()
        self.positions = (mask.cumsum(1) - 1).clamp(min=0)
        self.inputs = {"input_ids": ids.clamp(min=0), "attention_mask": mask, "position_ids": self.positions}
        self.choices = torch.tensor(
            [[t.choices[i][0] for i in (t.prompt.answer, 1 - t.prompt.answer)] for t in encoded]
        )

    def margins(self, *changes):
        with attach_hooks(self.model, *changes):
            logits = self.model(**self.inputs, logits_to_keep=1, use_cache=False).logits[:, -1]
        right, wrong = logits.gather(1, self.choices).T
        return right - wrong

    def traced(self, layers):
        """The margins and those blocks' outputs, with their graph if gradients are on."""
        states = []

        def keep(x):
            states.append(x.requires_grad_(torch.is_grad_enabled()))
            return x

        return self.margins(*((layer, keep) for layer in layers)), states
