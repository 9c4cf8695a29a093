"""Benchmarks run serially, and end with a table of each job's contenders."""

from collections import defaultdict

import pytest

from tests.benchmarks.timing import Timing, format_table, read_resident_bytes, reset_peak

TIMINGS = pytest.StashKey[dict]()


@pytest.fixture(autouse=True, scope="session")
def _serial(request):
    """pytest-benchmark switches itself off under xdist, and its tests would pass with nothing timed."""
    if hasattr(request.config, "workerinput"):
        pytest.fail("Benchmarks cannot be timed under pytest-xdist. Run them without -n.", pytrace=False)


@pytest.fixture(scope="session")
def timings(request):
    """By job and contender, the results of this run so far."""
    return request.config.stash.setdefault(TIMINGS, defaultdict(dict))


@pytest.fixture
def time_contender(benchmark, timings):
    """`time_contender(job, contender, function)` times the function for the table, and returns its result."""

    def run(job, contender, function, rounds=1):
        benchmark.group, before = job, reset_peak()
        result = benchmark.pedantic(function, rounds=rounds)
        growth = None if before is None else read_resident_bytes("VmHWM") - before
        benchmark.extra_info.update(contender=contender, added_bytes=growth)
        if not benchmark.disabled:
            timings[job][contender] = Timing(benchmark.stats["median"], growth, result)
        return result

    return run


def pytest_terminal_summary(terminalreporter, config):
    if any((timings := config.stash.get(TIMINGS, {})).values()):
        import torch

        terminalreporter.section(f"side by side, torch on {torch.get_num_threads()} thread(s)")
        for line in format_table(timings):
            terminalreporter.line(line)
