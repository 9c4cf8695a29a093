"""A claim's row: what was published, what was measured, and the outcome that the data support."""

import re
from collections.abc import Callable, Iterator, Mapping, ValuesView
from dataclasses import dataclass, field, fields, is_dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Literal, NoReturn

import pytest

from studylib.evidence.gate import InvalidIntervention
from studylib.plugin.tiers import Missing, rehearsing, tier_of

if TYPE_CHECKING:
    from studylib.evidence.findings import Finding

type Row = dict[str, str]
type ModelRole = Literal["paper", "substitute", ""]

POSITIVE_OUTCOMES = ("replicated", "supported", "holds")
NEGATIVE_OUTCOMES = ("not replicated", "does not carry over", "contradicted")
ASSERTION_ERRORS = (AssertionError, InvalidIntervention, pytest.fail.Exception)
SNAPSHOT_MISMATCH = pytest.StashKey[bool]()


def has_verdict(value: Any) -> bool:
    return hasattr(value, "verdict") and hasattr(value, "reason")


def format_value(value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{key} {format_value(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return ", ".join(map(format_value, value))
    if has_verdict(value):
        return f"{value.verdict}: {value.reason}"
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def get_children(value: Any) -> dict[Any, Any]:
    """The fields of a dataclass, or the items of a list, tuple or mapping, by key."""
    if is_dataclass(type(value)):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return dict(value) if isinstance(value, Mapping) else {}


def iterate_gate_passes(value: Any) -> Iterator[bool]:
    """For each per-prompt record at any depth of `value`, whether the edit passed the gate."""
    if hasattr(value, "reach") and hasattr(value, "passed"):
        yield value.passed
    else:
        for child in get_children(value).values():
            yield from iterate_gate_passes(child)


def find_results(value: Any) -> Iterator[Any]:
    """The verdicts in `value`. A ladder, a sweep or bare records are a no-op if no record passed the gate."""
    if has_verdict(value):
        yield value
    elif isinstance(value, str) and value in ("no-op", "underpowered", "uncontrolled"):
        yield SimpleNamespace(verdict=value, reason=f"The verdict is {value}.")
    elif isinstance(value, Mapping | list | tuple) and not (value and hasattr(next(iter(value)), "reach")):
        for child in get_children(value).values():
            yield from find_results(child)
    elif set(iterate_gate_passes(value)) == {False}:
        yield SimpleNamespace(verdict="no-op", reason="It passed the gate on no prompt.")


@dataclass
class Statement:
    """One call of `claim`. `no_op_reason` and `undecided_reason` come from verdicts that it did not expect."""

    text: str
    kind: str = ""
    published: str = ""
    measured: str = ""
    finding: "Finding | None" = None
    is_decided: bool = False  # by `Claim.decide`
    no_op_reason: str = ""
    undecided_reason: str = ""
    result_digests: str = ""  # of the stored results in `measured`, separated by spaces

    def get_outcome(self, model: ModelRole, *, passed: bool) -> tuple[str, str]:
        """The outcome and its note. `passed` is whether the test's own assertions held."""
        is_published = "F" in self.kind and bool(self.published)
        outcome, note = ("", "") if self.finding is None else (self.finding.outcome, self.finding.reason)
        if self.no_op_reason:
            return "failed", f"The edit was a no-op. {self.no_op_reason}"
        if outcome == "inconclusive" or self.undecided_reason:
            return "inconclusive", note if outcome == "inconclusive" else self.undecided_reason
        if outcome == "contradicted" or not passed:
            if is_published and model:
                return "not replicated" if model == "paper" else "does not carry over", note
            return "contradicted", note
        if self.kind == "D":
            return "by design", note
        if is_published and model == "paper":
            return "replicated", note
        return outcome or ("shown" if self.kind == "P" else "holds"), note


@dataclass
class Claim:
    """The `claim` fixture. Call it before asserting, so that a failure still shows what was measured."""

    model: ModelRole = ""  # from the test's markers; a fixture may set it
    materials: str = ""  # shown in each row, where the test's id does not say what it ran on
    statements: list[Statement] = field(default_factory=list)
    untestable: bool = False
    attach: Callable[[Any], list[str]] = lambda value: []  # stores results, and returns their digests

    def __call__(
        self,
        text: str,
        *,
        kind: str = "F",
        published: Any = None,
        measured: Any = None,
        evidence: Any = None,
        expects: str | tuple[str, ...] = (),
    ) -> None:
        """`kind` is A (arithmetic), F (finding), P (published value), several ("F, P"), or D (true by design).

        A no-op in `measured` or `evidence` fails the test, and an underpowered or uncontrolled result in
        `measured` makes the claim inconclusive, unless `expects` names that verdict. `evidence` is not shown.
        Until `decide` is called, the finding is that each result in `measured` has a verdict in `expects`.
        """
        if not re.fullmatch(r"[AFP](,? ?[AFP])*|D", kind):
            raise ValueError(f'kind must be "A", "F", "P", several as in "F, P", or "D"; got {kind!r}.')
        expected = (expects,) if isinstance(expects, str) else expects
        measured, evidence = (
            list(v) if isinstance(v, ValuesView | Iterator) else v for v in (measured, evidence)
        )

        def get_reason(value: Any, *verdicts: str) -> str:
            results = (r for r in find_results(value) if r.verdict in verdicts and r.verdict not in expected)
            return next((result.reason for result in results), "")

        statement = Statement(
            text,
            kind,
            format_value(published),
            "(stand-in)" if rehearsing() else format_value(measured),
            no_op_reason=get_reason([measured, evidence], "no-op"),
            undecided_reason=get_reason(measured, "underpowered", "uncontrolled"),
            result_digests=" ".join(self.attach(measured)),
        )
        self.attach(evidence)
        if expected and (results := list(find_results(measured))):
            from studylib.evidence.findings import judge_all, judge_verdict

            statement.finding = judge_all(*(judge_verdict(result, *expected) for result in results))
        self.statements.append(statement)

    def decide(self, finding: "Finding") -> None:
        """Sets the outcome of the latest claim from `finding`, in place of an assertion. Several must all hold."""
        from studylib.evidence.findings import judge_all

        if not self.statements or not hasattr(finding, "outcome"):
            raise TypeError(f"Call claim(...), then claim.decide with a Finding; got {finding!r}.")
        statement = self.statements[-1]
        earlier = [statement.finding] if statement.is_decided and statement.finding is not None else []
        statement.finding, statement.is_decided = judge_all(*earlier, finding), True

    def not_testable(self, reason: str) -> NoReturn:
        """Skips the test, as the behaviour that the claim is about is absent."""
        __tracebackhide__ = True
        self.untestable = True
        pytest.skip(reason)

    def get_outcomes(self, error: BaseException | None, *, xfailed: bool = False) -> list[tuple[str, str]]:
        """An outcome and a note for each statement, given the exception that ended the test."""
        message, row_count = str(error or "").strip().partition("\n")[0], len(self.statements) or 1
        if isinstance(error, pytest.skip.Exception | Missing):
            skipped = "not testable" if self.untestable else "not run", message
            return (
                [  # a skip does not undo an earlier claim's finding
                    s.get_outcome(self.model, passed=True) if s.is_decided else skipped
                    for s in self.statements[:-1]
                ]
                + [skipped]
            )
        if error and not (isinstance(error, ASSERTION_ERRORS) and self.statements):
            return [("error", f"{type(error).__name__}: {message}")] * row_count
        outcomes = [statement.get_outcome(self.model, passed=not error) for statement in self.statements]
        if error and not xfailed:
            return [("failed", message) if pair[0] in NEGATIVE_OUTCOMES else pair for pair in outcomes]
        return outcomes


CLAIM = pytest.StashKey[Claim]()


def get_model_role(item: pytest.Item) -> ModelRole:
    if item.get_closest_marker("substitute_model"):
        return "substitute"
    return "paper" if item.get_closest_marker("paper_model") or tier_of(item) == "gpu" else ""


def evaluate_claim(test: Callable[..., None], *, model: ModelRole = "paper", **fixtures: Any) -> Row:
    """Calls a claim's test function on constructed `fixtures`, and returns its last row. Nothing is reported."""
    claim, error = Claim(model), None
    try:
        test(claim=claim, **fixtures)
    except (*ASSERTION_ERRORS, pytest.skip.Exception) as raised:
        error = raised
    return build_rows(claim, claim.get_outcomes(error), test.__name__)[-1]


def build_rows(claim: Claim, outcomes: list[tuple[str, str]], test_name: str) -> list[Row]:
    return [
        {"claim": s.text, "kind": s.kind, "published": s.published, "measured": s.measured}
        | {"outcome": outcome, "note": note, "results": s.result_digests}
        for s, (outcome, note) in zip(claim.statements or [Statement(test_name)], outcomes, strict=False)
    ]


def amend_report(report: pytest.TestReport, rows: list[Row], *, excused: bool) -> None:
    """Makes pytest's own outcome follow the rows'. If `excused`, a contradicted finding does not fail."""
    failing = ("failed", "error", *(() if excused else NEGATIVE_OUTCOMES))
    messages = {row["outcome"]: f"{row['claim']}: {row['outcome']}. {row['note']}" for row in rows}
    if failures := [messages[outcome] for outcome in failing if outcome in messages]:
        report.outcome, report.longrepr = "failed", report.longrepr if report.failed else failures[0]
        vars(report).pop("wasxfail", None)
    elif report.passed and (
        unmet := [messages[o] for o in (*NEGATIVE_OUTCOMES, "inconclusive") if o in messages]
    ):
        report.outcome, report.wasxfail = "skipped", unmet[0]


def judge(item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport) -> list[Row]:
    """The rows of a test that has ended. Amends `report` where pytest's own outcome would mislead."""
    claim, tier = item.stash.get(CLAIM, Claim()), tier_of(item)
    error = call.excinfo.value if call.excinfo else None
    is_broken = error and (isinstance(error, InvalidIntervention) or SNAPSHOT_MISMATCH in item.stash)
    if isinstance(error, Missing) or (is_broken and hasattr(report, "wasxfail")):  # no finding, so no xfail
        report.outcome = "failed"
        vars(report).pop("wasxfail", None)
    xfailed = hasattr(report, "wasxfail")
    outcomes = claim.get_outcomes(error, xfailed=xfailed)
    rows = build_rows(claim, outcomes, getattr(item, "originalname", item.name))
    xpassed = report.failed and not error  # under a strict xfail mark
    for row in rows:
        if rehearsing() and row["outcome"] not in ("error", "not run"):
            row |= {"outcome": "rehearsed", "note": ""}
            if isinstance(error, ASSERTION_ERRORS):
                report.outcome, report.wasxfail = "skipped", "a stand-in need not show the finding"
        elif xpassed:
            if row["outcome"] in (*NEGATIVE_OUTCOMES, "inconclusive"):
                report.outcome, report.longrepr = "passed", None
            elif row["outcome"] != "failed":
                row |= {"outcome": "failed", "note": str(report.longrepr)}
        elif xfailed and error:
            row["note"] = row["note"] or report.wasxfail
    amend_report(report, rows, excused=xfailed or xpassed or claim.model == "substitute")
    case = item.callspec.id if hasattr(item, "callspec") else ""  # distinguishes the rows of one claim
    case = ", ".join(part for part in (case, claim.materials) if part not in ("", tier))
    return [row | {"tier": tier, "case": case, "test": item.nodeid} for row in rows]
