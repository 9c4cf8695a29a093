"""Fixtures that several test files share."""

import pytest

IMPORTS = """
import os, pathlib, time, pytest
from dataclasses import replace
from fixtures.handmade import build_effect, handmade_effect, handmade_scores
from studylib.plugin.tiers import missing, rehearsing
"""


@pytest.fixture
def _plugin_modules():
    """Imported before pytester saves sys.modules, so that it does not import them again for each run."""
    import studylib.plugin.run_directory
    import studylib.plugin.snapshots
    import studylib.report.page  # noqa: F401


@pytest.fixture
def run(_plugin_modules, pytester, monkeypatch, pytestconfig):
    """Runs pytest in this process, after writing `source` as the only test file."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
    monkeypatch.setattr("sys.dont_write_bytecode", True)

    def run_pytest(*args, source=None):
        if source:
            (pytester.path / "test_it.py").write_text(IMPORTS + source)
        plugins = ["-p", "studylib.plugin", "-p", "syrupy", "-p", "no:unraisableexception"]
        return pytester.runpytest_inprocess(*plugins, "--assert=plain", "--tb=line", *args)

    return run_pytest
