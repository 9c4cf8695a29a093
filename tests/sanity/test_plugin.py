"""The plugin, in projects that have no conftest."""

import json
from dataclasses import replace
from functools import partial

import pytest
import torch

import studylib as sl
from fixtures.tiny import tiny_dictionary, tiny_prompts, tiny_subject
from studylib.plugin.snapshots import RecordLines

pytestmark = pytest.mark.cpu


def outcomes(result):
    return [line[:15].strip() for line in result.outlines if line[15:].startswith(("row", "test_row"))]


def test_an_unrelated_project_is_left_alone(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # other packages' plugins import numpy
    pytester.makepyfile("""
        import sys, pytest
        @pytest.fixture
        def claim(): pytest.skip("the project's own fixture and marker")
        @pytest.mark.gpu
        def test_own(claim): pass
        @pytest.mark.gpu
        def test_light(pytestconfig):
            assert pytestconfig.pluginmanager.has_plugin("studylib")
            assert not {"torch", "scipy", "numpy", "pandas", "matplotlib"} & sys.modules.keys()
    """)
    result = pytester.runpytest_subprocess("-p", "studylib", "-q", "-m", "gpu", "--strict-markers")
    assert result.ret == 0
    assert len(result.outlines) == 2
    result.assert_outcomes(passed=1, skipped=1)


def test_each_ending_has_its_outcome(run):
    result = run(
        source="""
pytestmark = [pytest.mark.small, pytest.mark.paper_model]
expected = pytest.mark.xfail(reason="measured 0.2", strict=True)
def test_1(claim):
    claim("row", published=0.0389, measured=handmade_effect().conversion)
    claim("row")
    claim("row", kind="A", published=1)
    claim("row", kind="P")
@expected
def test_2(claim): claim("row", published=1); claim("row"); assert False
@expected
def test_3(claim): claim("row")
@expected
def test_4(claim): claim("row"); {}["crash"]
def test_5(claim): claim("row"); assert False
def test_6(claim): claim("row"); claim.not_testable("it never lies")
@pytest.mark.skip
def test_row(claim): pass
def test_row_kind(claim): claim("row", kind="X")
"""
    )
    assert outcomes(result) == [
        *("replicated", "holds", "holds", "shown", "not replicated", "contradicted"),
        *("failed", "error", "failed", "not testable", "not run", "error"),
    ]
    result.assert_outcomes(passed=1, xfailed=1, failed=4, skipped=2)
    result.stdout.fnmatch_lines(
        ["*published: 0.0389", "*measured:  13 of 18 (*", "*measured 0.2", "*never lies"]
    )


GPU = """
@pytest.mark.cpu
def test_tiny(claim): claim("row")
@pytest.mark.gpu
def test_absent(claim): claim("row"); missing("no weights")
@pytest.mark.gpu
def test_untestable(claim): claim("row"); claim.not_testable("no lies")
@pytest.mark.gpu
def test_real(claim, pinned): claim("row", published=1, measured=0.777); assert [1] == pinned
@pytest.mark.gpu
def test_wrong(claim): claim("row"); assert not rehearsing()
"""


@pytest.mark.parametrize(
    ("args", "status", "rows", "message"),
    [
        (["-k", "absent or tiny"], 0, ["holds", "not run"], "gpu tier: no weights"),
        (["-k", "absent", "-m", "not small"], 0, ["not run"], "gpu tier: no weights"),
        (["-k", "absent or real", "-m", "gpu"], 1, ["not run", "replicated"], "cannot run: no weights"),
        (
            ["-k", "untestable or tiny", "-m", "cpu or gpu"],
            1,
            ["holds", "not testable"],
            "reproduced nothing",
        ),
        (["-k", "real", "-m", "gpu"], 0, ["replicated"], "not yet pinned: test_it.py::test_real"),
        (["-k", "not absent", "--rehearsal", "--snapshot-update"], 0, ["rehearsed"] * 3, "REHEARSAL"),
        (["-k", "absent", "--rehearsal"], 1, ["not run"], "Nothing was rehearsed"),
        (["-k", "real", "--rehearsal", "-m", "gpu"], 1, ["rehearsed"], "reproduces nothing"),
    ],
)
def test_the_gpu_tier_is_green_only_if_it_reproduced(run, pytester, args, status, rows, message):
    result = run(*args, source=GPU)
    assert (result.ret, outcomes(result)) == (status, rows)
    assert message in result.stdout.str()
    assert not (pytester.path / "__pinned__").exists()


def test_claims_that_did_not_run_share_a_row(run):
    result = run(source='@pytest.mark.parametrize("i", "abc")\ndef test_it(claim, i): missing("no weights")')
    result.stdout.fnmatch_lines(["not run * 3 claims", "*no weights", "3 not run"])


def test_a_rehearsal_is_labelled_in_its_directory(run, pytester):
    run("-k", "real", "--rehearsal", "--study-dir=out", source=GPU)
    page = (pytester.path / "out/report.html").read_text()
    assert "Nothing here is a reproduction" in page
    assert "0.777" not in page


PINS = """
@pytest.mark.parametrize("tier", [pytest.param(t, marks=getattr(pytest.mark, t)) for t in ("cpu", "gpu")])
def test_pin(tier, pinned):
    records = [replace(r, reach=r.reach + {drift}, noise={drift}) for r in handmade_effect().records]
    records[3] = replace(records[3], {change})
    assert records == pinned
def test_other(snapshot): assert 1 == snapshot
"""


def test_snapshots_change_by_one_line_and_spare_other_tiers(run, pytester):
    cpu, gpu = (pytester.path / f"__pinned__/test_it/test_pin[{tier}].jsonl" for tier in ("cpu", "gpu"))
    run("-m", "cpu", source=PINS.format(drift=0.0, change="")).assert_outcomes(failed=1)
    assert run("--snapshot-update").ret == 0
    before = cpu.read_text().splitlines()
    assert len(before) == 21
    assert run("--snapshot-update", source=PINS.format(drift=3e-4, change="")).ret == 0
    assert cpu.read_text().splitlines() == before
    run(source=PINS.format(drift=0.1, change="")).assert_outcomes(failed=2, passed=1)
    result = run("--assert=rewrite", "--tb=short", source=PINS.format(drift=3e-4, change="answer=1"))
    result.stdout.fnmatch_lines(["*prompt 'p3': answer 0 -> 1"])
    assert run("-m", "cpu", "--snapshot-update").ret == 0
    assert [i for i, line in enumerate(cpu.read_text().splitlines()) if line != before[i]] == [0, 4]
    assert run("--snapshot-update", source="def test_other(snapshot): assert 1 == snapshot").ret == 0
    assert gpu.read_text().splitlines() == before


def test_a_real_snapshot_follows_its_prompts_and_not_the_threads(request):
    subject, prompts, extension = tiny_subject(), tiny_prompts(12), RecordLines()
    edit = sl.ablate(tiny_dictionary(subject), range(20))
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))

    def serialize(thread_count):
        torch.set_num_threads(thread_count)
        return extension.serialize(subject.measure(edit, prompts, controls=2))

    snapshot = serialize(1)
    assert extension.matches(serialized_data=serialize(2), snapshot_data=snapshot)
    prompts[5] = replace(prompts[5], text="a longer question than the others")
    assert next(extension.diff_lines(serialize(1), snapshot)).endswith("1 of 12 prompts differ.")


KEEPS = """
@pytest.mark.parametrize("name", ["first", "second"])
def test_keep(study, claim, name):
    assert study.keep(name, lambda: {value}) == study.keep(name, lambda: {value}) == {value}
    (study.dir / f"{{name}}.csv").write_text("{value}")
    study.note({{"model": pathlib.Path.cwd() / "weights"}})
    claim("row")
"""


def test_a_rerun_reuses_nothing_and_loses_nothing(run, pytester):
    out = pytester.mkdir("out")
    (out / "notes.txt").write_text("mine")
    (out / "first.csv").write_text("mine")
    assert run(f"--study-dir={out}", source=KEEPS.format(value=1)).ret == 0
    assert run(f"--study-dir={out}", "-k", "first", source=KEEPS.format(value=22)).ret == 0
    run(f"--study-dir={out}", "-k", "typo").stdout.fnmatch_lines(["*is as it was."])
    index = json.loads((out / "study.json").read_text())
    assert (index["results"], len(index["claims"])) == (["first"], 1)
    assert index["notes"] == [{"model": ".../weights"}]
    assert {path.name for path in out.glob("[!.]*")} == {
        *("earlier", "first.csv", "notes.txt", "recompute.py", "records", "report.html", "study.json")
    }
    assert sorted(path.read_text() for path in out.rglob("first.csv")) == ["1", "22", "mine"]
    assert len(list(out.glob("earlier/*/records/second.json"))) == 1
    assert not any(str(pytester.path) in path.read_text() for path in out.rglob("*") if path.is_file())


def test_a_failed_subtest_or_teardown_is_no_replication(run):
    result = run(
        source="""
@pytest.fixture
def leaky(): yield; assert False
def test_1(claim, subtests):
    claim("row", published=1)
    with subtests.test(): assert False
def test_2(claim, leaky): claim("row", published=1)
"""
    )
    assert outcomes(result) == ["failed", "failed"]


def test_a_directory_that_cannot_be_used_is_refused_at_the_start(run, pytester, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    run(f"--study-dir={tmp_path}", source=KEEPS.format(value=1)).stderr.fnmatch_lines(["*Choose another*"])
    run("--study-dir=test_it.py").stderr.fnmatch_lines(["*Cannot write*"])
    (pytester.path / "pytest.ini").write_text("[pytest]")
    run("--study-dir", str(tmp_path)).stderr.fnmatch_lines(["*missed*pytest.ini*with the = sign*"])
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("name", ["", "../out", "/out", "a//b", "a\\b"])
def test_a_name_stays_inside_the_directory(study, name):
    with pytest.raises(ValueError, match="name must look like"):
        study.keep(name, list)
