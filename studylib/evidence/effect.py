"""What one edit did to a set of prompts, and the verdict that the records support."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean, median
from typing import Any, get_args

from studylib.evidence.answers import (
    Change,
    Comparison,
    Ungated,
    compare_answers,
    compute_rate,
    find_constant_answer,
)
from studylib.evidence.gate import Gate, InvalidIntervention, Status
from studylib.evidence.metrics import (
    MetricEffect,
    Verdict,
    describe_missing_controls,
    describe_no_op,
    get_metric_names,
)
from studylib.evidence.records import Record, Reply, find_active_controls
from studylib.evidence.stats import Rate

METRIC_SENTENCES = {
    "effect": "There is an effect on {}.",
    "compensated": "It is compensated on {}.",
    "null": "Within the equivalence bound: {}.",
}


@dataclass(frozen=True, repr=False)
class Effect:
    edit: str
    records: tuple[Record, ...]
    gate: Gate = field(default_factory=Gate)
    complete: bool = False  # a patch, ablation or projection, which has no larger dose
    control_note: str = ""  # why the requested controls could not run
    family_size: int = 1  # the number of edits that were compared together

    @cached_property
    def counts(self) -> dict[Status, int]:
        seen = Counter(r.status for r in self.records)
        return {status: seen[status] for status in get_args(Status)}

    @cached_property
    def passing(self) -> list[Record]:
        """The prompts that rates count. Raises if there are none."""
        if passing := [r for r in self.records if r.passed]:
            return passing
        raise InvalidIntervention(f"{self.edit}: {describe_no_op(self.records)}")

    @cached_property
    def metrics(self) -> dict[str, MetricEffect]:
        """The shift and verdict of each metric, by name."""
        arguments = self.records, self.gate, self.complete, self.control_note, self.family_size
        return {name: MetricEffect(name, *arguments) for name in get_metric_names(self.records)}

    @cached_property
    def has_choices(self) -> bool:
        return all(r.choices for r in self.records)

    @cached_property
    def unanswered(self) -> str | None:
        """How the model fails to answer the task at all, if it does."""
        if (mass := median(r.mass for r in self.records)) < self.gate.least_mass:
            return (
                f"The model puts almost no probability on any choice ({mass:.1g} of its likeliest token's). "
                "Use choices that it would write, or a prefill that leads to them."
            )
        if self.has_choices and (answer := find_constant_answer(self.records)) is not None:
            return (
                f"The model answers {answer!r} to all {len(self.records)} prompts, whatever is right. "
                "Use a task that it can do."
            )
        return None

    def _compute_gated_rate(self, change: Change) -> Rate:
        passing = self.passing
        if self.unanswered:
            raise InvalidIntervention(f"{self.edit}: {self.unanswered}")
        return compute_rate(change, passing)

    @cached_property
    def conversion(self) -> Rate:
        """Wrong to right."""
        return self._compute_gated_rate("conversion")

    @cached_property
    def damage(self) -> Rate:
        """Right to wrong."""
        return self._compute_gated_rate("damage")

    @cached_property
    def flips(self) -> Rate:
        """Any changed answer."""
        return self._compute_gated_rate("flips")

    @cached_property
    def rates(self) -> dict[Change, Rate]:
        """The gated rates that exist."""
        rates = {}
        for change in get_args(Change):
            with suppress(InvalidIntervention):
                rates[change] = getattr(self, change)
        return rates

    @property
    def ungated(self) -> Ungated:
        return Ungated(self.records)

    @property
    def margin_shift(self) -> float:
        """The mean change of the margin on passing prompts. `metrics["margin"].shift` is over all prompts."""
        if "margin" not in self.metrics:
            raise InvalidIntervention(f"{self.edit}: plain and generated text have no margin. Read .metrics.")
        return fmean(r.edited_margin - r.clean_margin for r in self.passing)  # type: ignore[operator]

    @cached_property
    def controls(self) -> list[int]:
        """The controls that count: those that changed something on at least half the passing prompts."""
        return find_active_controls(self.passing)

    @cached_property
    def _comparisons(self) -> dict[Change, Comparison]:
        return {}

    def against_controls(self, change: Change = "flips") -> Comparison:
        if change not in get_args(Change):
            raise ValueError(f'Unknown rate {change!r}. Use "conversion", "damage" or "flips".')
        if change not in self._comparisons:
            getattr(self, change)  # raises if the rate does not exist
            self._comparisons[change] = compare_answers(change, self.passing, self.controls)
        return self._comparisons[change]

    @property
    def answer_bias(self) -> str | None:
        """The answer that the edit favors whether it is right or wrong, if there is one."""
        return self.against_controls().answer_bias if self.rates else None

    @property
    def adjusted_p_values(self) -> dict[str, float]:
        """For the changed answers and each metric, Bonferroni's p-value in a family of `family_size` edits."""
        answers = {"flips": min(1.0, self.against_controls().p * self.family_size)} if self.rates else {}
        return answers | {name: metric.adjusted_p_value for name, metric in self.metrics.items()}

    @property
    def verdict(self) -> Verdict:
        """On changed answers. Without choices, on the loss, or on the score of generated text."""
        return self._judgement[0]

    @cached_property
    def reason(self) -> str:
        """The ground for the verdict, with any answer bias and the metrics that are decided."""
        sentences = [self._judgement[1]]
        if (answer := self.answer_bias) is not None:
            count = sum(r.choices[r.edited_choice].strip() == answer for r in self.passing)
            sentences.append(
                f"This is answer bias: the edited model answers {answer!r} on {count} of {len(self.passing)} "
                "prompts, right or wrong, so its conversions show nothing."
            )
        for verdict, template in METRIC_SENTENCES.items():
            if names := [name for name, metric in self.metrics.items() if metric.verdict == verdict]:
                sentences.append(template.format(", ".join(names)))
        return " ".join(sentences)

    @cached_property
    def _judgement(self) -> tuple[Verdict, str]:
        if not any(r.passed for r in self.records):
            for metric in self.metrics.values():  # an exact backup leaves the logits within the noise floor
                if metric.verdict == "compensated":
                    return metric.verdict, f"On the {metric.name}, t{metric.reason[1:]}"
            return "no-op", describe_no_op(self.records)
        if not self.has_choices:
            primary = self.metrics["score" if isinstance(self.records[0], Reply) else "loss"]
            if primary.verdict == "null" and (objection := self._check_metrics("kl", "top1")):
                return "underpowered", f"The loss is within its bound, but {objection}."
            return primary.verdict, f"On the {primary.name}, t{primary.reason[1:]}"
        if self.unanswered:
            return "underpowered", self.unanswered
        gate, test = self.gate, self.against_controls()
        changed = f"{test.hits} of {test.n} answers changed"
        if test.p <= gate.alpha:
            return "effect", f"{changed}, more than under {len(self.controls)} controls (p = {test.p:.3g})."
        is_frequent = self.flips.lower() > gate.change_rate + 1e-9  # 1 of 1 gives exactly 5%
        if len(self.controls) < gate.fewest_controls and (is_frequent or self._could_be_effect):
            missing = describe_missing_controls(len(self.controls), gate, self.control_note)
            return "uncontrolled", f"{changed}, {missing}."
        if is_frequent or self._could_be_effect:
            verdict: Verdict = "nonspecific" if is_frequent else "underpowered"
            return verdict, f"{changed}, not clearly more than under the controls (p = {test.p:.3g})."
        if objection := self._check_null():
            return "underpowered", f"{changed}, but {objection}."
        rates = ", ".join(f"{change} {rate}" for change, rate in self.rates.items() if change != "flips")
        return "null", f"{changed}, though the edit had the reach to flip them: {rates}."

    @property
    def _could_be_effect(self) -> bool:
        """Whether so many clusters flipped that some set of controls would give `effect`."""
        flipped = {r.cluster for r in self.passing if r.edited_choice != r.clean_choice}
        return 0.5 ** len(flipped) <= self.gate.alpha

    def _check_null(self) -> str | None:
        """The first condition of `null` that fails. None of them reads the controls' margins or metrics."""
        gate, passing = self.gate, self.passing
        strong = [r for r in passing if r.status == "strong"]
        if not strong or len(strong) < gate.null_strong_share * len(passing):
            return f"the edit had the reach to flip {f'only {len(strong)}' if strong else 'none'} of them"
        accepted = (r.answer in (r.clean_choice, r.edited_choice) for r in self.records)
        if isinstance(passing[0], Reply) and not any(accepted):
            return "the scoring function accepted no reply at all, so it may be unable to"
        for change, rate in self.rates.items():
            if rate.hits and rate.upper() >= gate.null_flip_rate:
                return f"the {change} rate is {rate}"
        if objection := self._check_metrics("margin", "loss"):
            return objection
        if (limit := compute_rate("flips", strong).upper()) >= gate.null_flip_rate:
            return f"these prompts only bound the flip rate below {limit:.1%}"
        if objection := self._check_metrics("top1"):
            return objection
        if margin := self.metrics.get("margin"):  # a few wrong answers must not vanish among many right ones
            for is_right, group in ((False, "wrong"), (True, "right")):
                selected = [r.passed and (r.clean_choice == r.answer) == is_right for r in self.records]
                if any(selected) and (mean := abs(margin.shifts[selected]).mean()) > margin.bound:
                    return (
                        f"the margins of the {sum(selected)} {group} answers moved by {mean:.3g} on average"
                    )
        return None

    def _check_metrics(self, *names: str) -> str | None:
        """Names the first of these metrics that is not `null`. Format 1 recorded the margin only."""
        for metric in (self.metrics[name] for name in names if name in self.metrics):
            is_undecided_rate = metric.name == "top1" and metric.verdict == "underpowered"
            if (
                is_undecided_rate
                and metric.absolute_shifts.compute_upper_limit(1, 0.95) <= self.gate.null_top1_shift
            ):
                continue  # the loss is null too, so the flip rate's confidence is enough
            if metric.verdict != "null":
                limit = f"up to {metric.absolute_limit:.3g} on average, against a bound of {metric.bound:.3g}"
                return f"{metric.name} is not null (it moved by {limit})"
        return None

    def summary(self) -> dict[str, Any]:
        """Every headline number that exists for this effect."""
        numbers: dict[str, Any] = {"verdict": self.verdict, "counts": self.counts}
        for change in get_args(Change):
            with suppress(InvalidIntervention):
                numbers[f"ungated_{change}"] = compute_rate(change, self.records).summary()
                test = self.against_controls(change)
                numbers[change] = self.rates[change].summary() | {
                    "control_hits": list(test.control_hits),
                    "p_controls": test.p_controls,
                    "p_prompts": test.p_prompts,
                }
        with suppress(InvalidIntervention):
            numbers["margin_shift"] = self.margin_shift
        if self.answer_bias is not None:
            numbers["answer_bias"] = self.answer_bias
        if self.family_size > 1:
            numbers["adjusted_p_values"] = self.adjusted_p_values
        numbers["metrics"] = {name: metric.summary() for name, metric in self.metrics.items()}
        return numbers | {"logit_delta": max(r.logit_delta for r in self.records)}

    def __repr__(self) -> str:
        rows = [
            ("edit", self.edit),
            ("verdict", f"{self.verdict}: {self.reason}"),
            ("prompts", ", ".join(f"{n} {status}" for status, n in self.counts.items() if n)),
        ]
        if self.verdict != "no-op":
            for change in get_args(Change) if self.has_choices else ():
                rows.append((change, str(self.rates.get(change, "not defined on these prompts"))))
            if reaches := [r.reach for r in self.records if r.passed]:
                rows.append(("reach", f"median {median(reaches):.3g}"))
            rows += [(name, f"{m.verdict}: {m.describe_shift()}") for name, m in self.metrics.items()]
        if self.family_size > 1:
            adjusted = ", ".join(f"{name} {p:.3g}" for name, p in self.adjusted_p_values.items())
            rows.append(("family", f"one of {self.family_size} edits; adjusted p: {adjusted}"))
        return "\n".join(f"{name:<12} {value}" for name, value in rows)
