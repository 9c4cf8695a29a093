"""Keeps a journal of finished batches until a run passes, so that the same command resumes."""

import shutil
from collections.abc import Callable, Generator
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from studylib.evidence.journal import Journal


class Resume:
    """Every test keeps a journal in --study-dir. Without one, long-running tests keep it in pytest's cache."""

    def __init__(
        self, config: pytest.Config, run_directory: Path, is_long_running: Callable[[pytest.Item], bool]
    ) -> None:
        self.config, self.run_directory, self.is_long_running = config, run_directory, is_long_running
        self.journal: Journal | None = None
        self.used: set[str] = set()
        self.reused = 0

    def get_journal_directory(self, item: pytest.Item) -> Path | None:
        if self.config.getoption("study_dir"):
            return self.run_directory.parent / ".journal"
        cache = getattr(self.config, "cache", None)
        return cache.mkdir("studylib") if cache and self.is_long_running(item) else None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self.journal = None
        if directory := self.get_journal_directory(item):
            from studylib.evidence.journal import Journal

            self.journal = Journal(directory, self.run_directory.name)
        with self.journal.activate() if self.journal else nullcontext():
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.when == "teardown" and self.journal and self.journal.used:
            used = [str(self.journal.directory / key) for key in self.journal.used]
            report.studylib_journal = used, self.journal.reused  # type: ignore[attr-defined]
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        used, reused = getattr(report, "studylib_journal", ((), 0))
        self.used.update(used)
        self.reused += reused

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        """A run that passed has nothing left to resume."""
        yield
        if not session.exitstatus and not hasattr(self.config, "workerinput"):
            for entry in map(Path, self.used):
                shutil.rmtree(entry, ignore_errors=True)
                with suppress(OSError):  # another run's entries remain
                    entry.parent.rmdir()

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self.reused:
            terminalreporter.write_line(
                f"Resumed: reused {self.reused} per-prompt results of an unfinished run with the same model, "
                "edits, prompts, dtype and code."
            )
