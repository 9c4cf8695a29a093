"""The pytest plugin: markers, options and fixtures. A run that uses none of them is left as it is."""

import sys
from collections.abc import Generator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from studylib.plugin.claims import CLAIM, Claim, get_model_role, judge
from studylib.plugin.resume import Resume
from studylib.plugin.run import Run
from studylib.plugin.seeds import format_seed_id, parse_seeds
from studylib.plugin.tiers import CONFIG, TIERS, UNPINNED, rehearsing, tier_of
from studylib.plugin.workers import WorkerSetup, assign_resources

if TYPE_CHECKING:
    from studylib.plugin.snapshots import Pinned
    from studylib.plugin.study import Study

RUN_SETTINGS = pytest.StashKey[dict[str, Any]]()  # the run directory and, on a worker, its index


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("studylib")
    group.addoption("--study-dir", metavar="DIR", help="keep records, report.html and recompute.py in DIR")
    group.addoption(
        "--rehearsal", action="store_true", help="run only the gpu tier, on stand-ins; never a reproduction"
    )
    group.addoption(
        "--training-seeds",
        metavar="0,1,...",
        type=parse_seeds,
        help="repeat the tests that use training_seed, and report on how many seeds each claim holds",
    )


def pytest_configure(config: pytest.Config) -> None:
    for tier, materials in TIERS.items():
        config.addinivalue_line("markers", f"{tier}: {materials}")
    config.addinivalue_line("markers", "pinned_tolerance(x): how far a pinned float may move (default 1e-3)")
    config.addinivalue_line("markers", "paper_model: the paper's own model, as on the gpu tier")
    config.addinivalue_line("markers", "substitute_model: a contradicted finding does not fail the test")
    token = CONFIG.set(config)
    config.add_cleanup(lambda: CONFIG.reset(token))
    if hasattr(config, "workerinput"):
        config.stash[RUN_SETTINGS] = config.workerinput["studylib"]
    else:
        run = Run(config)
        config.stash[RUN_SETTINGS] = {"run_directory": str(run.directory), "is_remote": False}
        config.pluginmanager.register(run)
        config.pluginmanager.register(WorkerSetup(str(run.directory)))
    config.pluginmanager.register(
        Resume(config, Path(config.stash[RUN_SETTINGS]["run_directory"]), is_long_running)
    )


def is_long_running(item: pytest.Item) -> bool:
    return (
        tier_of(item) in ("small", "gpu")
        and uses_fixture(item, "study", "claim", "pinned")
        and not rehearsing()
    )


def uses_fixture(item: pytest.Item, *fixtures: str) -> bool:
    """Whether the test takes one of our fixtures, and not a project's own of the same name."""
    found = getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {})
    return any(found[name][-1].func.__module__ == __name__ for name in fixtures if found.get(name))


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "training_seed" in metafunc.fixturenames and (seeds := metafunc.config.getoption("training_seeds")):
        metafunc.parametrize("training_seed", seeds, indirect=True, ids=format_seed_id, scope="session")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    settings = config.stash[RUN_SETTINGS]
    is_engine_imported = "studylib.engine" in sys.modules
    if "worker_index" in settings and (
        is_engine_imported or any(uses_fixture(item, "study", "claim", "pinned") for item in items)
    ):
        assign_resources(settings["worker_index"], settings["worker_count"])
    if rehearsing():
        config.hook.pytest_deselected(items=[item for item in items if tier_of(item) != "gpu"])
        items[:] = [item for item in items if tier_of(item) == "gpu"]


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    ended = call.when == "call" or (call.when == "setup" and not report.passed)
    claimed = CLAIM in item.stash or uses_fixture(item, "claim")
    if ended and (claimed or uses_fixture(item, "study", "pinned")):
        report.studylib = {  # type: ignore[attr-defined]  # xdist carries it to the controller
            "rows": judge(item, call, report) if claimed else [],
            "tier": tier_of(item),
            "unpinned": UNPINNED in item.stash,
        }
    return report


@pytest.fixture(scope="session", name="study")  # `study` here is the submodule
def study_fixture(pytestconfig: pytest.Config) -> "Study":
    """`study.keep(name, compute)` computes a result once a run, and keeps it under --study-dir."""
    return open_study(pytestconfig)


def open_study(config: pytest.Config) -> "Study":
    from studylib.plugin.study import Study

    settings = config.stash[RUN_SETTINGS]
    directory = Path(settings["run_directory"])
    if (settings["is_remote"] or config.getoption("study_dir")) and not directory.is_dir():
        pytest.fail(
            f"This worker cannot access {directory}. Workers on other machines need a --study-dir that all of "
            "them mount at the same path.",
            pytrace=False,
        )
    directory.mkdir(mode=0o700, exist_ok=True)
    return Study(directory, rehearsal=rehearsing())


def attach_results(item: pytest.Item, value: Any) -> list[str]:
    """Store the results in a claimed or pinned `value` under --study-dir, and return their digests."""
    is_stored = item.config.getoption("study_dir") and not rehearsing()
    return open_study(item.config).attach(item.name, value) if is_stored else []


@pytest.fixture
def claim(request: pytest.FixtureRequest) -> Claim:
    """`claim(text, kind=, published=, measured=)` adds a row to the summary, with the test's outcome."""
    item = request.node
    return item.stash.setdefault(CLAIM, Claim(get_model_role(item), attach=partial(attach_results, item)))


@pytest.fixture(scope="session")
def training_seed(request: pytest.FixtureRequest) -> int | None:
    """Each of --training-seeds in turn, or None without that option."""
    return getattr(request, "param", None)


@pytest.fixture
def pinned(request: pytest.FixtureRequest, snapshot: Any) -> "Pinned":
    """`assert effect == pinned`: exact on verdicts and answers, tolerant on floats; see --snapshot-update."""
    from studylib.plugin.snapshots import RecordLines, create_pinned

    mark = request.node.get_closest_marker("pinned_tolerance")
    tolerance = [*mark.args, *mark.kwargs.values()][0] if mark else RecordLines.tolerance
    return create_pinned(snapshot, tolerance, partial(attach_results, request.node))
