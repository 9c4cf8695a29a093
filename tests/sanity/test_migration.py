"""Files of format 1 open whole. tests/data/format1 holds an instance of every class that format stored."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest

from fixtures.handmade import handmade_scores
from studylib.evidence import schema, store
from studylib.report.page import write_report

pytestmark = pytest.mark.cpu

RUN_DIRECTORY = Path(__file__).parents[1] / "data" / "format1" / "run"
RESULT_NAMES = json.loads((RUN_DIRECTORY / "study.json").read_bytes())["results"]


def get_record_path(name):
    return RUN_DIRECTORY / "records" / f"{name}.json"


def iterate_leaves(node):
    """The scalar values of an encoded node's fields, whatever the names of the fields."""
    if isinstance(node, dict):
        node = [item for key, item in node.items() if key not in ("$type", "$summary", "$curves")]
    if isinstance(node, list):
        for item in node:
            yield from iterate_leaves(item)
    else:
        yield repr(node)


@pytest.mark.parametrize("name", RESULT_NAMES)
def test_format_1_result_opens_whole_and_saves_in_the_current_format(name, tmp_path):
    result = store.load(get_record_path(name))
    store.save(result, tmp_path / "copy.json")
    old, new = (json.loads(path.read_bytes()) for path in (get_record_path(name), tmp_path / "copy.json"))
    assert (old["studylib"], new["studylib"]) == (1, schema.FORMAT_VERSION)
    assert not Counter(iterate_leaves(old["result"])) - Counter(iterate_leaves(new["result"]))
    assert '"studylib.' not in json.dumps(new), "a stored class has no stable tag: see schema.TAG_MODULES"
    assert repr(store.load(tmp_path / "copy.json")) == repr(result)


def test_format_1_results_keep_their_values():
    effect = store.load(get_record_path("effect"))
    summary = json.loads(get_record_path("effect").read_bytes())["result"]["$summary"]
    assert effect.verdict == summary["verdict"] == "effect"
    assert effect.conversion.hits == summary["conversion"]["hits"]
    assert effect.conversion.lower() == pytest.approx(summary["conversion"]["lower"])
    assert (effect.complete, effect.records[0].metrics) == (False, {})  # fields that format 1 lacks
    scores = store.load(get_record_path("scores"))
    expected_margins = [record.margin for record in handmade_scores(8).records]
    assert [record.margin for record in scores.records] == pytest.approx(expected_margins)


def test_report_is_built_from_a_format_1_directory(tmp_path):
    shutil.copytree(RUN_DIRECTORY, tmp_path / "run")
    page = write_report(tmp_path / "run").read_text(encoding="utf-8")
    assert all(name in page for name in [*RESULT_NAMES, "The push converts answers"])


def test_only_the_tags_of_library_classes_are_migrated():
    nodes = [{"hits": 3, "n": 6, "$type": f"{module}:Rate"} for module in ("studylib.removed", "user_module")]
    rate, foreign = store.decode(schema.migrate_format_1(nodes))
    assert (type(rate).__name__, rate.hits, rate.n, foreign) == ("Rate", 3, 6, {"hits": 3, "n": 6})
