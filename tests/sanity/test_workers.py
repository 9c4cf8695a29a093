"""A whole study under pytest-xdist gives what a serial run gives."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.thorough
ROOT = Path(__file__).parents[2]
# Loaded by each worker: logs every result that is computed, as opposed to read back.
SPY = """
import os, pathlib
from studylib.evidence import store

def save(result, path, save=store.save):
    if name := path.as_posix().partition("/records/")[2]:  # and not a batch of the journal
        with pathlib.Path(__file__).with_name("computed.log").open("a") as log:
            print(os.getpid(), name, file=log)
    save(result, path)

store.save = save
"""


def run_study(directory, *options):
    command = [sys.executable, "-m", "pytest", "tests/claims/test_deception.py", "-m", "cpu", *options]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(directory.parent)}
    command += [f"--study-dir={directory}", "-p", "no:cacheprovider"]
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    records = directory / "records"
    files = {path.relative_to(records).as_posix(): path.read_bytes() for path in records.rglob("*.json")}
    return files, (directory / "curve.csv").read_text(), json.loads((directory / "study.json").read_bytes())


def test_two_workers_give_the_serial_records_and_compute_each_once(tmp_path):
    (tmp_path / "spy.py").write_text(SPY)
    serial, serial_curve, serial_index = run_study(tmp_path / "serial")
    shared, shared_curve, shared_index = run_study(tmp_path / "shared", "-n", "2", "-p", "spy")
    assert len(serial) > 10
    assert shared == serial
    assert shared_curve == serial_curve
    assert shared_index["claims"] == serial_index["claims"]
    log = [line.split() for line in (tmp_path / "computed.log").read_text().splitlines()]
    assert sorted(name for _, name in log) == sorted(serial)
    assert len({process for process, _ in log}) == 2


RACE = """
import os, pathlib, time

def compute():
    pathlib.Path(f"computed-{os.getpid()}").touch()
    time.sleep(0.2)
    return [os.getpid(), (1, 2.5)]

def test_each(study, claim):
    pathlib.Path(f"ready-{os.getpid()}").touch()
    for _ in range(3000):
        if len(list(pathlib.Path().glob("ready-*"))) < 2:
            time.sleep(0.01)
    shared = study.keep("shared", compute)
    seen = [os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"], os.environ["OMP_NUM_THREADS"], repr(shared)]
    claim("row", measured="|".join(map(str, seen)))
"""
# The documented remote set-up, with a local process in the place of each ssh connection.
PROXIES = [f"--px=id={name}//popen//execmodel=thread" for name in "ab"]
PROXIES += [f"--tx=popen//via={name}" for name in "ab"]


@pytest.mark.parametrize(
    ("workers", "expected", "a_machine"), [(["--tx=2*popen"], {"4", "7"}, 2), (PROXIES, {"4"}, 1)]
)
def test_workers_share_a_result_and_split_their_machine(pytester, monkeypatch, workers, expected, a_machine):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,7")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    pytester.makepyfile(RACE)
    assert pytester.runpytest_subprocess("--dist=each", *workers, "--study-dir=out").ret == 0
    rows = json.loads((pytester.path / "out/study.json").read_text())["claims"]
    seen = [row["measured"].split("|") for row in rows]
    processes, devices, threads, results = map(set, zip(*seen, strict=True))
    assert (len(processes), len(results), devices) == (2, 1, expected)
    assert int(*threads) <= max(1, os.cpu_count() // a_machine)
    assert len(list(pytester.path.glob("computed-*"))) == 1


def test_a_remote_worker_needs_a_shared_directory(pytester):
    pytester.makepyfile("def test_it(study): pass")
    result = pytester.runpytest_subprocess("--dist=load", *PROXIES)
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*Workers on other machines need a --study-dir*"])
