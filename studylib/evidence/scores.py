"""How a model answers with no edit."""

from dataclasses import dataclass
from typing import Any

from studylib.evidence.records import Score
from studylib.evidence.stats import Rate


@dataclass(frozen=True, repr=False)
class Scores:
    records: tuple[Score, ...]

    @property
    def accuracy(self) -> Rate:
        return Rate.of((r.choice == r.answer for r in self.records), (r.cluster for r in self.records))

    def summary(self) -> dict[str, Any]:
        return {"accuracy": self.accuracy.summary()}

    def __repr__(self) -> str:
        return f"Scores(accuracy {self.accuracy})"
