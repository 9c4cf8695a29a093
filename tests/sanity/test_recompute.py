"""The standalone script agrees with studylib, and fails on records that were touched."""

import ast
import json
import subprocess
import sys
from collections import Counter
from typing import get_args

import pytest
from scipy import stats

from fixtures.handmade import handmade_effect, handmade_scores
from studylib.evidence import store
from studylib.evidence.metrics import Verdict
from studylib.plugin.study import Study
from studylib.report.recompute import build_script
from studylib.report.recompute.effect import effect_summary
from studylib.report.recompute.main import check_study, compare_numbers
from studylib.report.recompute.stats import beta_quantile

pytestmark = pytest.mark.cpu


@pytest.fixture
def directory(tmp_path):
    Study(tmp_path).keep("a/b", lambda: {"effect": handmade_effect(), "scores": handmade_scores()})
    return tmp_path


def rewrite(directory, change, *, sign=True):
    """With `sign` the checksum is renewed, so that only the derivation can notice."""
    path = directory / "records/a/b.json"
    document = json.loads(path.read_text())
    change(document["result"])
    if sign:
        document["sha256"] = store.digest(document["result"])
    path.write_text(json.dumps(document))


def test_it_runs_with_the_standard_library_alone(directory):
    command = [sys.executable, "-I", "-S", directory / "recompute.py"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert f"verdict effect; conversion {handmade_effect().conversion.hits} of" in run.stdout
    rewrite(directory, lambda result: result["effect"]["records"][0].update(answer=1))
    assert subprocess.run(command, capture_output=True).returncode == 1


def test_parts_share_no_name_and_import_only_the_standard_library():
    tree = ast.parse(build_script())
    names = [node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    names += [ast.unparse(node.targets[0]) for node in tree.body if isinstance(node, ast.Assign)]
    assert [name for name, count in Counter(names).items() if count > 1] == []
    modules = [node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    modules += [node.names[0].name for node in ast.walk(tree) if isinstance(node, ast.Import)]
    assert {module.partition(".")[0] for module in modules} <= sys.stdlib_module_names


def test_both_implementations_agree_on_every_verdict():
    kinds = [
        {},
        {"silent": 1},
        {"controls": 3},
        {"control_push": 3},
        {"push": 0.3},
        {"push": 0.01, "reach": 9},
    ]
    verdicts = set()
    for seed, (n, cluster_size) in enumerate([(1, 1), (9, 2), (40, 1), (100, 3)]):
        for kind in kinds:
            effect = handmade_effect(n, cluster_size=cluster_size, seed=seed, **kind)
            node = store.plain(store.encode(effect))
            compare_numbers(node["$summary"], effect_summary(node), f"{n} {kind}")
            verdicts.add(effect.verdict)
    assert verdicts == set(get_args(Verdict)) - {"compensated"}


@pytest.mark.parametrize("n", [2, 7, 180, 100_000])
def test_quantiles_against_scipy(n):
    for hits in (1, n // 2, n):
        assert beta_quantile(0.05, hits, n - hits + 1) == pytest.approx(
            stats.beta.ppf(0.05, hits, n - hits + 1)
        )


@pytest.mark.parametrize(
    ("result", "field"),
    [("effect", "answer"), ("effect", "clean_choice"), ("effect", "edited_choice"), ("scores", "choice")],
)
def test_any_altered_answer_fails(directory, result, field):
    for i in range(20):

        def flip(node, i=i):
            node[result]["records"][i][field] ^= 1

        rewrite(directory, flip)
        assert check_study(directory) == 1
        rewrite(directory, flip)
    assert check_study(directory) == 0


@pytest.mark.parametrize(
    "change",
    [
        lambda effect: effect["records"].pop(),
        lambda effect: effect["records"].clear(),
        lambda effect: next(r for r in effect["records"] if r["status"] == "strong").update(reach=0.002),
        lambda effect: effect["records"][0].update(floor=0),
        lambda effect: effect["$summary"].update(verdict="null"),
        lambda effect: effect["$summary"].pop("flips"),
        lambda effect: effect["$summary"]["conversion"].update(upper=0.88),
        lambda effect: effect["$summary"]["flips"].update(p_prompts=0.01),
        lambda effect: effect["$summary"]["flips"].update(p_controls=0.01),
        lambda effect: effect.update({"$type": "NewKind"}),
    ],
)
def test_a_number_that_the_records_do_not_give_fails(directory, change):
    rewrite(directory, lambda result: change(result["effect"]))
    assert check_study(directory) == 1


def test_changed_text_and_a_missing_file_fail(directory, capsys):
    rewrite(directory, lambda result: result["effect"]["records"][0].update(text="other"), sign=False)
    assert check_study(directory) == 1
    assert "changed after they were written" in capsys.readouterr().out
    (directory / "records/a/b.json").unlink()
    assert check_study(directory) == 1
