"""From measurements to records."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from studylib.engine.reducer import LogitReducer, Readout
from studylib.engine.runs import EditMeasurement
from studylib.evidence.gate import Gate, status
from studylib.evidence.records import MetricValues, Record
from studylib.models.tokenization import TokenizedPrompt

type Question = dict[str, Any]


def assign_clusters(ids: Sequence[str], labels: Sequence[Any], contents: Sequence[Hashable]) -> list[str]:
    """Exact repeats are one observation whatever their labels, so their clusters are merged."""
    names = [
        f"#{prompt_id}" if label is None else str(label) for prompt_id, label in zip(ids, labels, strict=True)
    ]
    first_names: dict[Hashable, str] = {}
    clusters = DisjointSet(names)
    for name, content in zip(names, contents, strict=True):
        clusters.merge(first_names.setdefault(content, name), name)
    return [clusters[name] for name in names]


def describe_questions(prompts: Sequence[TokenizedPrompt], *, by_answer: bool = False) -> list[Question]:
    """The fields of each prompt's record that do not depend on the edit.

    With `by_answer`, labelled repeats that have different right answers stay in their own clusters.
    """
    ids, contents = [t.id for t in prompts], [(t.key, frozenset(t.choices)) for t in prompts]
    labels = [t.prompt.cluster for t in prompts]
    answers = [
        t.choices[t.prompt.answer] if by_answer and t.prompt.cluster is not None else None for t in prompts
    ]
    clusters = assign_clusters(ids, labels, list(zip(contents, answers, strict=True)))
    return [
        {
            "id": t.id,
            "cluster": c,
            "text": t.prompt.text,
            "choices": t.prompt.choices,
            "answer": t.prompt.answer,
        }
        for t, c in zip(prompts, clusters, strict=True)
    ]


def compute_rounding_step(logit: np.ndarray, eps: float) -> np.ndarray:
    return eps * 2 ** np.floor(np.log2(np.maximum(np.abs(logit), 1e-30)))


class RecordBuilder:
    def __init__(self, questions: Sequence[Question], reducer: LogitReducer, gate: Gate, eps: float) -> None:
        self.questions, self.clean, self.gate = questions, reducer.clean, gate
        self.rounding = compute_rounding_step(reducer.get_top_logits(), eps).tolist()
        self.mass = reducer.compute_choice_mass().tolist()

    def build(
        self,
        edit: EditMeasurement,
        noise: np.ndarray,
        controls: Sequence[EditMeasurement],
        direct: Readout | None = None,
        coverage: np.ndarray | None = None,
    ) -> list[Record]:
        count, clean, edited = len(self.questions), self.clean, edit.readout

        def to_list(values: np.ndarray | None) -> list[Any]:
            return [None] * count if values is None else values.tolist()

        def transpose(rows: Sequence[Any]) -> list[tuple[Any, ...]]:
            return list(map(tuple, np.array(rows).reshape(len(rows), count).T.tolist()))

        metrics = {
            name: list(
                map(
                    MetricValues,
                    values.tolist(),
                    edited.metrics[name].tolist(),
                    transpose([control.readout.metrics[name] for control in controls]),
                    to_list(direct.metrics[name] if direct else None),
                )
            )
            for name, values in clean.metrics.items()
        }
        columns = {
            "clean_choice": clean.choice.tolist(),
            "edited_choice": edited.choice.tolist(),
            "clean_margin": to_list(clean.margin),
            "edited_margin": to_list(edited.margin),
            "direct_margin": to_list(direct.margin if direct else None),
            "logit_delta": edited.logit_delta.tolist(),
            "reach": edited.reach.tolist(),
            "noise": noise.tolist(),
            "floor": list(map(self.gate.floor, noise.tolist(), self.rounding)),
            "size": edit.size.tolist(),
            "coverage": [1.0] * count if coverage is None else coverage.tolist(),
            "mass": self.mass,
            "control_choices": transpose([np.where(c.size > 0, c.readout.choice, None) for c in controls]),  # type: ignore[call-overload]
            "control_margins": transpose(
                [c.readout.margin for c in controls if c.readout.margin is not None]
            ),
        }
        records = []
        for i, (question, *values) in enumerate(zip(self.questions, *columns.values(), strict=True)):
            fields = dict(zip(columns, values, strict=True))
            fields["status"] = status(
                intended=edit.intended[i],
                arrived=fields["size"] > 0,
                reach=fields["reach"],
                floor=fields["floor"],
                margin=np.inf if clean.margin is None else fields["clean_margin"],
            )
            records.append(Record(**question, **fields, metrics={name: metrics[name][i] for name in metrics}))
        return records
