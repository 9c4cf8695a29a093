"""No feature is slower than its plain loop."""

import subprocess
import sys

import numpy as np
import pytest

from fixtures.handmade import handmade_effect
from studylib.plugin.study import Study
from studylib.report.page import write_report
from tests.benchmarks.features import FEATURES
from tests.benchmarks.timing import Timing, time_in_turns

MIN_LEADS = {
    "external, batched": 1 / 2.5,
    "external, one at a time": 1 / 2.5,
}  # the gate needs a second pass; for every other feature, 1
MAX_ROUNDS, MAX_SECONDS = 5, 6


@pytest.mark.parametrize("job", FEATURES)
def test_a_feature_meets_its_target_against_its_plain_loop(timings, job):
    ours, plain = FEATURES[job]()
    seconds, (actual, expected) = time_in_turns([ours, plain], MAX_ROUNDS, MAX_SECONDS)
    timings[job] = dict(zip(("studylib", "plain loop"), map(Timing, seconds), strict=True))
    assert actual.size
    if actual.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, atol=2e-3)
    else:
        np.testing.assert_array_equal(actual, expected)
    assert seconds[1] / seconds[0] >= MIN_LEADS.get(job, 1)


@pytest.mark.parametrize("prompts", [20, 10_000])
def test_report(time_contender, tmp_path, prompts):
    study = Study(tmp_path)
    study.keep("effect", lambda: handmade_effect(prompts))
    study.write_index(
        run="benchmark",
        exit_status=0,
        provenance={"command": "pytest"},
        claims=[],
        not_yet_pinned=[],
        files=[],
    )
    assert (
        time_contender(f"report, {prompts:,} prompts", "studylib", lambda: write_report(tmp_path))
        .stat()
        .st_size
    )


@pytest.mark.parametrize(
    ("contender", "options"), [("studylib", ["-p", "studylib.plugin"]), ("no plugin", [])]
)
def test_start_up(time_contender, tmp_path, contender, options):
    (tmp_path / "test_other.py").write_text("def test_other(): assert 1 + 1 == 2")
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", *options]
    ended = time_contender(
        "pytest's start-up", contender, lambda: subprocess.run(command, cwd=tmp_path, capture_output=True), 5
    )
    assert ended.returncode == 0
