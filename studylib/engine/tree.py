"""Token sequences laid out as nodes, so that a prefix common to several is computed once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from studylib.models.images import Image

HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def mix_hash(keys: np.ndarray, values: np.ndarray | int) -> np.ndarray:
    """A 64-bit hash of each key with its value."""
    product = (keys + np.asarray(values).astype(np.uint64)) * HASH_MULTIPLIER
    return product ^ (product >> np.uint64(29))


@dataclass(frozen=True)
class TokenSequence:
    """One sequence. Tokens are shared between sequences only while their `tags`, how they are edited, agree."""

    ids: np.ndarray
    tags: np.ndarray
    image: Image | None


class PrefixTree:
    """Nodes are numbered depth first. Unshared, they are the cells of the right-padded batch.

    node[sequence, position] is a node, or -1 for padding. For each node, `sequence` and `position` give a cell
    that holds it, and `limit` is the last position that it attends to: later than its own only inside an
    image whose tokens attend both ways.
    """

    def __init__(self, sequences: Sequence[TokenSequence], image_token: int | None, *, shared: bool) -> None:
        self.sequences, self.shared = sequences, shared
        self.lengths = np.array([len(sequence.ids) for sequence in sequences])
        self.valid = np.arange(self.lengths.max()) < self.lengths[:, None]
        ids = np.zeros(self.valid.shape, np.int64)
        ids[self.valid] = np.concatenate([sequence.ids for sequence in sequences])
        keys = np.zeros(ids.shape, np.uint64)
        keys[self.valid] = np.concatenate(
            [mix_hash(sequence.tags, sequence.ids + 1) for sequence in sequences]
        )
        limits = np.tile(np.arange(self.lengths.max()), (len(sequences), 1))
        self.image_token_mask = np.zeros(ids.shape, bool)
        for i, sequence in enumerate(sequences):
            if sequence.image is not None:
                self.image_token_mask[i, : len(sequence.ids)] = sequence.ids == image_token
                for start, end in np.flatnonzero(
                    np.diff(self.image_token_mask[i], prepend=0, append=0)
                ).reshape(-1, 2):
                    block = mix_hash(keys[i, start:end], np.arange(end - start)).sum(keepdims=True)
                    keys[i, start : start + 1] = mix_hash(block, sequence.image.key)
                    if sequence.image.bidirectional:
                        limits[i, start:end] = end - 1

        if shared:
            order = np.array(sorted(range(len(sequences)), key=lambda i: keys[i].tobytes()))
            new = self.valid[order]
            new[1:] &= ~np.logical_and.accumulate(keys[order[1:]] == keys[order[:-1]], axis=1)
        else:
            order, new = np.arange(len(sequences)), np.ones_like(self.valid)
        numbers = np.maximum.accumulate(np.where(new, new.cumsum().reshape(new.shape) - 1, -1), axis=0)
        self.node = np.where(self.valid, numbers[np.argsort(order)], -1)
        self.branch, self.position = np.nonzero(new)
        self.sequence = order[self.branch]
        self.ids = ids[self.sequence, self.position]
        self.limit = limits[self.sequence, self.position]

    def __len__(self) -> int:
        return len(self.ids)

    def get_mask(self, nodes: np.ndarray) -> np.ndarray:
        node_mask = np.zeros(len(self), bool)
        node_mask[nodes] = True
        return node_mask

    def get_downstream_mask(self, nodes: np.ndarray) -> np.ndarray:
        """The nodes whose state can depend on any of `nodes`."""
        reached = np.logical_or.accumulate(self.get_mask(nodes)[self.node] & self.valid, axis=1)
        return reached[self.sequence, self.limit]
