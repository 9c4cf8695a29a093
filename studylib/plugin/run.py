"""On the controller: gathers the claims, prints the summary, sets the exit status and keeps the study."""

import shutil
import tempfile
import textwrap
import time
import traceback
import uuid
from collections import Counter
from functools import partial
from pathlib import Path

import pytest

from studylib.plugin.claims import POSITIVE_OUTCOMES, Row
from studylib.plugin.seeds import merge_seed_rows
from studylib.plugin.tiers import gpu_demanded, rehearsing


def merge_not_run_rows(rows: list[Row]) -> list[Row]:
    """With one row for all the claims that were not run for the same reason."""
    groups: dict[object, list[Row]] = {}
    for i, row in enumerate(rows):
        groups.setdefault((row["tier"], row["note"]) if row["outcome"] == "not run" else i, []).append(row)
    blank = dict.fromkeys(("case", "kind", "published", "measured"), "")
    return [
        first | blank | {"claim": f"{1 + len(others)} claims"} if others else first
        for first, *others in groups.values()
    ]


class Run:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.id = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{uuid.uuid4().hex[:8]}"
        study_directory = config.getoption("study_dir")
        self.target = (
            config.invocation_params.dir / Path(study_directory).expanduser() if study_directory else None
        )
        self.directory = (self.target or Path(tempfile.gettempdir())) / f"unfinished-{self.id}"
        self.rows: list[Row] = []
        self.sort_keys: dict[str, tuple[str, str, int]] = {}  # orders the rows, whichever worker ends first
        self.unpinned: list[str] = []
        self.failed: set[str] = set()
        self.gpu_passed: list[bool] = []
        self.messages: list[str] = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        if self.target:
            from studylib.plugin.run_directory import check_configuration, list_previous_files

            check_configuration(self.config, self.target)
            list_previous_files(self.target)
            try:
                self.directory.mkdir(parents=True)
            except OSError as error:
                raise pytest.UsageError(f"Cannot write to --study-dir {self.target}: {error}") from error

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self.failed.add(report.nodeid)
        if not isinstance(report, pytest.SubtestReport) and (result := getattr(report, "studylib", None)):
            self.rows += result["rows"]
            self.sort_keys[report.nodeid] = (report.location[0], result["tier"], report.location[1] or 0)
            if result["unpinned"]:
                self.unpinned.append(report.nodeid)
            if result["tier"] == "gpu":
                self.gpu_passed.append(report.passed)

    def get_failure_reason(self) -> str | None:
        """Why the run may not be green, though no test failed."""
        rows = [row for row in self.rows if row["tier"] == "gpu"]
        outcomes = {row["outcome"] for row in rows if "F" in row["kind"] or rehearsing()}
        if rehearsing() and gpu_demanded():
            return "A rehearsal reproduces nothing, so it fails under -m gpu. Give --rehearsal alone."
        succeeded = bool(outcomes & {*POSITIVE_OUTCOMES, "rehearsed"}) if rows else any(self.gpu_passed)
        if rehearsing():
            return None if succeeded else "Nothing was rehearsed."
        if gpu_demanded() and self.gpu_passed and not succeeded:
            return "The gpu tier was asked for and reproduced nothing."
        return None

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        for row in self.rows:
            if row["test"] in self.failed and row["outcome"] in (*POSITIVE_OUTCOMES, "shown", "by design"):
                row |= {"outcome": "failed", "note": "a subtest or a teardown failed"}
        if not self.config.getoption("collectonly") and (reason := self.get_failure_reason()):
            self.messages.append(reason)
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
        self.rows.sort(key=lambda row: (self.sort_keys[row["test"]], row["test"]))
        self.rows = merge_seed_rows(self.rows)
        if self.target and (self.rows or any(self.directory.iterdir())):
            try:
                self.publish(self.target, int(session.exitstatus))
            except Exception:  # the summary of a long run is still printed
                self.messages.append(f"{traceback.format_exc()}The run's records remain in {self.directory}")
                session.exitstatus = pytest.ExitCode.INTERNAL_ERROR
        elif self.directory.exists():
            shutil.rmtree(self.directory)
            if self.target:
                self.messages.append(
                    f"No test stated a claim or kept a result, so {self.target} is as it was."
                )

    def publish(self, target: Path, exit_status: int) -> None:
        from studylib.plugin.paths import redact_paths
        from studylib.plugin.run_directory import get_provenance, publish_run
        from studylib.plugin.study import Study

        backup = publish_run(
            Study(self.directory, rehearsal=rehearsing()),
            target,
            self.rows,
            run=self.id,
            exit_status=exit_status,
            provenance=get_provenance(self.config),
            not_yet_pinned=redact_paths(self.unpinned),
        )
        self.messages.append(f"Report: {target / 'report.html'}")
        if backup:
            self.messages.append(f"The files that this run replaced are in {backup}")

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if not (self.rows or self.unpinned or self.messages or rehearsing()):
            return
        title = "REHEARSAL on stand-ins: not a reproduction" if rehearsing() else "claims"
        terminalreporter.section(title)
        width = max(shutil.get_terminal_size((110, 24)).columns, 60)
        indent = max([15, *(len(row["outcome"]) + 1 for row in self.rows)])
        wrap = partial(textwrap.wrap, width=width - indent, break_on_hyphens=False)
        for row in merge_not_run_rows(self.rows):
            good, bad = row["outcome"] in POSITIVE_OUTCOMES, row["outcome"] in ("failed", "error")
            terminalreporter.write(
                f"{row['outcome']:<{indent}}", green=good, red=bad, yellow=not (good or bad)
            )
            tier = "" if row["tier"] in row["case"].split("-") else row["tier"]
            tags = ", ".join(filter(None, [tier, row["case"], row["kind"]]))
            keys = () if row["outcome"] == "rehearsed" else ("published", "measured", "note")
            details = [f"{key + ':':<11}{row[key]}" for key in keys if row[key]]
            lines = wrap(row["claim"] + (f" [{tags}]" if tags else ""))
            for detail in details:
                lines += wrap(detail, initial_indent="  ", subsequent_indent=" " * 13)
            terminalreporter.write(("\n" + " " * indent).join(lines) + "\n")
        counts = Counter(row["outcome"] for row in self.rows)
        totals = ", ".join(f"{n} {outcome}" for outcome, n in counts.most_common())
        unpinned = [f"not yet pinned: {test}" for test in self.unpinned]
        for line in filter(None, [totals, *unpinned, *self.messages]):
            terminalreporter.write_line(line)
