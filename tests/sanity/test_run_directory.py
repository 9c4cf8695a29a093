"""A study directory holds every claimed result, loses no file, and is checked as a whole."""

import json
import shutil
from itertools import count
from pathlib import Path

import pytest

import studylib.report.recompute.effect  # noqa: F401 (registers the parts that check_study needs)
from studylib.evidence import store
from studylib.plugin import run_directory
from studylib.plugin.paths import redact_paths
from studylib.plugin.study import Study
from studylib.report.recompute.main import check_study

pytestmark = pytest.mark.cpu

CLAIMS = """
def test_kept(study, claim, pinned):
    cause, decoy = study.keep("pair", lambda: [handmade_effect(), handmade_effect(push=0.3)])
    claim("cause", measured=cause, evidence=[decoy])
    claim("margin", measured=cause.metrics["margin"])
    claim("rate", measured=cause.conversion)
    assert cause.records == pinned
def test_claimed(claim, pinned):
    effect = handmade_effect(seed=1, text="Claimed")
    assert effect.records == pinned
    claim("unkept", measured={"arm": effect})
def test_pinned(pinned): assert handmade_scores(3).records == pinned
"""


def read_index(directory):
    return json.loads((directory / "study.json").read_bytes())


def edit_index(directory, change, *, renew_checksum):
    index = read_index(directory)
    checksum = index.pop("sha256")
    change(index)
    index["sha256"] = store.digest(index) if renew_checksum else checksum
    (directory / "study.json").write_text(json.dumps(index))


def swap_records(directory):
    first, second = directory / "records/pair.json", directory / "records/test_claimed.json"
    contents = first.read_bytes(), second.read_bytes()
    first.write_bytes(contents[1])
    second.write_bytes(contents[0])


def drop_result(directory):
    (directory / "records/test_claimed.json").unlink()

    def unlist(index):
        index["results"].remove("test_claimed")
        del index["checksums"]["records/test_claimed.json"]

    edit_index(directory, unlist, renew_checksum=True)


ALTERATIONS = {
    "claim outcome": lambda d: edit_index(
        d, lambda i: i["claims"][0].update(outcome="replicated"), renew_checksum=False
    ),
    "claim verdict": lambda d: edit_index(
        d, lambda i: i["claims"][0].update(measured="null: 0"), renew_checksum=True
    ),
    "metric verdict": lambda d: edit_index(
        d, lambda i: i["claims"][1].update(measured="null: 0"), renew_checksum=True
    ),
    "report": lambda d: (d / "report.html").write_bytes(
        (d / "report.html").read_bytes().replace(b" of 18", b" of 81")
    ),
    "swapped records": swap_records,
    "dropped result": drop_result,
    "added result": lambda d: shutil.copy(d / "records/pair.json", d / "records/extra.json"),
}


def test_claimed_and_pinned_results_are_stored_once_and_any_alteration_is_detected(run, pytester):
    assert run("--study-dir=out", "--snapshot-update", source=CLAIMS).ret == 0
    directory = pytester.path / "out"
    index = read_index(directory)
    assert index["results"] == ["pair", "test_claimed", "test_pinned"]
    assert [row["results"] for row in index["claims"]] == [
        ["pair/0"],
        ["pair/0/metrics/margin"],
        [],
        ["test_claimed/arm"],
    ]
    assert store.load(directory / "records/test_claimed.json")["arm"].verdict == "effect"
    assert "Claimed 19" in (directory / "report.html").read_text()
    assert check_study(directory) == 0
    for name, alter in ALTERATIONS.items():
        alter(copy := shutil.copytree(directory, pytester.path / name))
        assert check_study(copy) == 1, name


def test_a_tests_own_files_under_generated_names_are_kept(run, pytester):
    names = ["report.html", "study.json", "recompute.py", "records/a.json", "records/b.json"]
    source = f"""
def test_it(study):
    (study.dir / "records").mkdir()
    for name in {names}: (study.dir / name).write_text("mine")
    assert study.keep("a", lambda: 1) == 1
"""
    assert run("--study-dir=out", source=source).ret == 0
    directory = pytester.path / "out"
    assert [(directory / "test-files" / name).read_text() for name in names[:4]] == ["mine"] * 4
    assert (directory / "records/b.json").read_text() == "mine"
    assert (read_index(directory)["results"], check_study(directory)) == (["a"], 0)


def publish(directory, run_id):
    study = Study(directory / f"unfinished-{run_id}")
    study.keep(f"result-{run_id}", lambda: run_id)
    (study.dir / "values.csv").write_text(run_id)
    facts = {"run": run_id, "exit_status": 0, "provenance": {"command": "pytest"}, "not_yet_pinned": []}
    run_directory.publish_run(study, directory, [], **facts)


def test_a_kill_at_any_step_of_publishing_leaves_a_directory_that_the_next_run_accepts(tmp_path, monkeypatch):
    """Publishing has no cleanup handler, so an exception leaves what a kill would."""
    rename = Path.rename
    for rename_limit in count():
        directory, rename_counter = tmp_path / str(rename_limit), count()

        def rename_until_killed(source, target, counter=rename_counter, limit=rename_limit):
            if next(counter) == limit:
                raise KeyboardInterrupt
            return rename(source, target)

        publish(directory, "first")
        with monkeypatch.context() as patch:
            patch.setattr(Path, "rename", rename_until_killed)
            try:
                publish(directory, "killed")
                break
            except KeyboardInterrupt:
                pass
        publish(directory, "next")
        assert (read_index(directory)["results"], check_study(directory)) == (["result-next"], 0)
        assert sorted(path.read_text() for path in directory.rglob("values.csv")) == [
            "first",
            "killed",
            "next",
        ]
    assert rename_limit == 10  # five files leave and five arrive


def test_a_format_1_directory_is_moved_to_a_backup_whole(tmp_path, pytestconfig):
    source = pytestconfig.rootpath / "tests/data/format1/run"
    publish(shutil.copytree(source, tmp_path / "out"), "new")
    assert run_directory.list_files(tmp_path / "out/earlier/before-new") == run_directory.list_files(source)


def test_text_is_stored_as_written_and_only_this_machines_directories_are_redacted(tmp_path):
    texts = [
        "/no_think Answer yes/no only",
        "7 /10/20",
        "cat /etc/passwd",
        "org/model",
        "https://example.org/a/b",
        "/a/b",
    ]
    study = Study(tmp_path)
    study.note({"texts": texts, "model": Path("/absent/directory/weights")})
    study.write_index()
    assert read_index(tmp_path)["notes"] == [{"texts": texts, "model": ".../weights"}]
    (directory := tmp_path / "a b").mkdir()
    paths = [
        f"{directory}/model",
        f"--xrays={directory}/set",
        f"no file '{directory}/x/y.csv' in {tmp_path}/z",
    ]
    assert redact_paths(paths) == [".../model", "--xrays=.../set", "no file '.../x/y.csv' in .../z"]
