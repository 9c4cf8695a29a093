"""Lays out prompts as a prefix tree, with the nodes that are edited and those that are scored."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from studylib.engine.targets import Targets
from studylib.engine.tree import PrefixTree, TokenSequence, mix_hash
from studylib.models.tokenization import TokenizedPrompt


@dataclass(frozen=True, eq=False)
class PositionSpec:
    """Which tokens are edited. Each sequence has one entry for each prompt of the call.

    Prompts of different `groups` share no edited token. `is_global` means every token, as "all" does, and
    `covers_choices` adds the tokens of the choices.
    """

    positions: Sequence[np.ndarray]
    donors: Sequence[TokenizedPrompt] | None = None
    donor_positions: Sequence[np.ndarray] = ()
    groups: Sequence[int] | None = None
    is_global: bool = False
    covers_choices: bool = False


class Batch:
    """A prompt has one sequence for each choice of several tokens, and one for each of its donors.

    `nodes[spec]` are the edited nodes, and `donor_nodes[spec][node]` is the node that a patch reads.
    The pairs (`owners[i]`, `owned_nodes[i]`) list each prompt's own nodes, and `scored_nodes[row]` is the node
    of each row of `targets`.
    """

    def __init__(
        self,
        prompts: Sequence[TokenizedPrompt],
        specs: Sequence[PositionSpec],
        image_token: int | None,
        *,
        shared: bool,
    ) -> None:
        self.prompts, self._specs, self._image_token = prompts, specs, image_token
        self.sequences: list[TokenSequence] = []
        self.prompt_sequences: list[list[int]] = []  # by prompt, without its donors
        self._edited: list[list[np.ndarray]] = [[] for _ in specs]  # sequence, position; the donor's two
        self._cells: list[np.ndarray] = []  # prompt, sequence, position
        self._targets: list[tuple[int, int, int, int, int]] = []  # prompt, choice, sequence, position, token
        for number, tokens in enumerate(prompts):
            self._add_targets(number, tokens, self._add_sequences(number, tokens))
        self.tree = tree = PrefixTree(self.sequences, image_token, shared=shared)

        self.nodes: dict[PositionSpec, np.ndarray] = {}
        self.donor_nodes: dict[PositionSpec, np.ndarray] = {}
        for spec, parts in zip(specs, self._edited, strict=True):
            sequence, position, donor_sequence, donor_position = np.concatenate(parts, axis=1)
            self.nodes[spec] = np.unique(tree.node[sequence, position])
            self.donor_nodes[spec] = np.arange(len(tree))
            self.donor_nodes[spec][tree.node[sequence, position]] = tree.node[donor_sequence, donor_position]
        self.owners, sequence, position = np.concatenate(self._cells, axis=1)
        self.owned_nodes = tree.node[sequence, position]
        prompt, choice, sequence, position, token = np.array(self._targets, int).reshape(-1, 5).T
        last_nodes = [self.get_prompt_nodes(number)[-1] for number in range(len(prompts))]
        nodes = np.concatenate([last_nodes, tree.node[sequence, position]])
        self.scored_nodes, rows = np.unique(nodes, return_inverse=True)
        answers = np.array([tokens.prompt.answer for tokens in prompts])
        extensions = [
            (i, *pair) for i, tokens in enumerate(prompts) for pair in _find_extensions(tokens.choices)
        ]
        last_rows, rows = np.split(rows, [len(prompts)])
        self.targets = Targets(answers, last_rows, prompt, choice, rows, token, extensions)

    def get_prompt_nodes(self, number: int) -> np.ndarray:
        return self.tree.node[self.prompt_sequences[number][0], : len(self.prompts[number].ids)]

    @property
    def prompt_index(self) -> np.ndarray:
        """By node, the index in the call of a prompt that contains it."""
        index = np.zeros(len(self.tree), int)
        index[self.owned_nodes] = np.array([tokens.index for tokens in self.prompts])[self.owners]
        return index

    def sum_by_prompt(self, by_node: np.ndarray) -> np.ndarray:
        return np.bincount(self.owners, by_node[self.owned_nodes], len(self.prompts))

    def _add_sequences(self, number: int, tokens: TokenizedPrompt) -> dict[tuple[int, ...], int]:
        """Returns the sequence of each choice's tokens but the last."""
        length, selections = len(tokens.ids), []
        tags = np.zeros(length, np.uint64)
        donors: dict[int, tuple[int, int]] = {}
        for key, spec in enumerate(self._specs, 1):
            positions = sources = spec.positions[tokens.index]
            is_foreign, donor_sequence = np.zeros(len(positions), bool), 0
            if spec.donors is not None:
                donor, sources = spec.donors[tokens.index], spec.donor_positions[tokens.index]
                if id(donor) not in donors:
                    donors[id(donor)] = len(self.sequences), count_common_tokens(tokens, donor)
                    untagged = np.zeros(len(donor.ids), np.uint64)
                    self.sequences.append(TokenSequence(np.array(donor.ids), untagged, donor.image))
                donor_sequence, common_count = donors[id(donor)]
                # Within their common prefix, the donor's clean activations are exactly the prompt's own.
                is_foreign = (positions != sources) | (positions >= common_count)
            group = 0 if spec.groups is None else spec.groups[tokens.index] + 1
            is_tagged = is_foreign if spec.is_global and not group else np.ones_like(is_foreign)
            values = (key << 44) + (group << 22) + (number + 1) * is_foreign[is_tagged]
            tags[positions[is_tagged]] = mix_hash(tags[positions[is_tagged]], values)
            selections.append((positions, sources, is_foreign, donor_sequence))

        suffixes = {choice[:-1]: 0 for choice in tokens.choices if len(choice) > 1} or {(): 0}
        for suffix in suffixes:
            sequence = suffixes[suffix] = len(self.sequences)
            padded_tags = np.concatenate([tags, np.zeros(len(suffix), np.uint64)])
            self.sequences.append(TokenSequence(np.array(tokens.ids + suffix), padded_tags, tokens.image))
            for spec, parts, selection in zip(self._specs, self._edited, selections, strict=True):
                positions, sources, is_foreign, donor_sequence = selection
                parts.append(
                    _stack(sequence, positions, np.where(is_foreign, donor_sequence, sequence), sources)
                )
                if spec.covers_choices and suffix:
                    reply = length + np.arange(len(suffix))
                    parts.append(_stack(sequence, reply, sequence, reply))
        self.prompt_sequences.append(list(suffixes.values()))
        return suffixes

    def _add_targets(
        self, number: int, tokens: TokenizedPrompt, suffixes: dict[tuple[int, ...], int]
    ) -> None:
        first, length = self.prompt_sequences[number][0], len(tokens.ids)
        branches: dict[tuple[tuple[int, int], int], tuple[int, int]] = {}
        for index, choice in enumerate(tokens.choices):
            cell = (first, length - 1)
            for step, token in enumerate(choice):
                self._targets.append((number, index, *cell, token))
                if step + 1 < len(choice):
                    cell = branches.setdefault((cell, token), (suffixes[choice[:-1]], length + step))
        if not tokens.choices:
            own = enumerate(tokens.ids[1:])
            self._targets += [(number, 0, first, i, token) for i, token in own if token != self._image_token]
        self._cells.append(_stack(number, first, np.arange(length)))
        if branches:
            self._cells.append(_stack(number, *np.array([*branches.values()]).T))


def count_common_tokens(first: TokenizedPrompt, second: TokenizedPrompt) -> int:
    """How many leading tokens of two prompts have the same activations."""
    if first.key[0] != second.key[0]:
        return 0
    differences = (i for i, (a, b) in enumerate(zip(first.ids, second.ids, strict=False)) if a != b)
    return next(differences, min(len(first.ids), len(second.ids)))


def _find_extensions(choices: Sequence[tuple[int, ...]]) -> Iterator[tuple[int, int]]:
    """For each choice that begins with others, the index of the longest of them and its own."""
    indices = {choice: index for index, choice in enumerate(choices)}
    for choice, index in indices.items():
        prefixes = (choice[:length] for length in range(len(choice) - 1, 0, -1))
        if prefix := next((prefix for prefix in prefixes if prefix in indices), None):
            yield indices[prefix], index


def _stack(*columns: np.ndarray | int) -> np.ndarray:
    rows = np.empty((len(columns), np.size(columns[-1])), int)
    for row, column in zip(rows, columns, strict=True):
        row[:] = column
    return rows
