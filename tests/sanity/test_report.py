"""report.html shows what the records hold, and users' text stays text."""

import json
import re
from dataclasses import dataclass
from html import unescape

import numpy as np
import pytest

from fixtures.handmade import build_effect, handmade_effect, handmade_scores
from studylib.evidence.curve import Curve
from studylib.evidence.family import build_family
from studylib.evidence.ladder import Ladder, Rung, Trial
from studylib.evidence.separation import Separation
from studylib.plugin.study import Study
from studylib.report.figures import plot_changes, plot_curve, plot_metrics, plot_reach
from studylib.report.page import write_report

pytestmark = pytest.mark.cpu
RUN = {"run": "1", "exit_status": 2, "provenance": {"command": "pytest"}, "not_yet_pinned": []}
MARKUP = '</script><img src=x onerror="alert(1)"> $\\frac$'


@dataclass(frozen=True)
class Sweep:
    effects: list

    def curves(self):
        return [Curve(f"by layer {MARKUP}", "layer", "rate", [MARKUP, "b"], {"edit": [None, 0.5]})]


def test_the_page_finds_nested_results_and_escapes_text(tmp_path):
    study, effect = Study(tmp_path), handmade_effect(text=MARKUP, silent=1)
    trial = Trial(handmade_effect(8), handmade_effect(8, push=0.1))
    ladder = Ladder((Rung("top 4", trial, trial),))
    study.keep("a", lambda: {1: [(effect, handmade_scores())], "s": Sweep([trial.collateral]), "n": 0.125})
    study.keep("b", lambda: ladder)
    study.note({"model": MARKUP})
    (tmp_path / "own.png").write_bytes(b"own")
    row = dict.fromkeys(["claim", "published", "measured", "note", "test", "tier", "case", "outcome"], MARKUP)
    study.write_index(claims=[row | {"kind": "A"}], files=["own.png"], **RUN)
    page = write_report(tmp_path).read_text()
    assert "<img src=x" not in page
    assert not re.search(r'(src|href)="(?!data:|#)', page)
    expected = [effect.reason, trial.collateral.reason, repr(ladder), f"by layer {MARKUP}", "0.125"]
    expected += ["Reach against margin", "against controls", "base64,b3du", "did not finish", "Arithmetic"]
    assert [text for text in expected if text not in unescape(page)] == []
    data = json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])
    first = data["sets"][0]
    texts = [data["strings"][row[first["columns"].index("text")][0]] for row in first["rows"]]
    assert texts == [record.text for record in effect.records]
    assert len(data["sets"]) == 7
    assert set(re.findall(r'data-set="(.*?)"', page)) == {each["name"] for each in data["sets"]}
    assert set(re.findall(r'href="#(.*?)"', page)) <= set(re.findall(r' id="(.*?)"', page))


def test_many_results_are_listed_without_plots(tmp_path):
    study, effects = Study(tmp_path), [handmade_effect(9 + i) for i in range(5)]
    study.keep("effects", lambda: effects)
    study.keep("ranking", lambda: [Separation(700 + i, (2.0,), (0.0,)) for i in range(5)])
    study.write_index(claims=[], files=[], **RUN)
    page = unescape(write_report(tmp_path).read_text())
    assert "<img" not in page
    assert all(effect.reason in page for effect in effects)
    assert all(f"feature {700 + i}; difference 2; auc 1" in page for i in range(5))


def test_the_page_shows_metrics_families_and_plain_text(tmp_path):
    clean = np.linspace(1, 3, 30)
    study, text = Study(tmp_path), build_effect(clean, clean - 2, choices=())
    family = build_family(build_effect(clean, clean * (2 + i), [clean + 0.1] * 20) for i in range(5))
    study.keep("text", lambda: text)
    study.keep("family", lambda: family)
    study.write_index(claims=[], files=[], **RUN)
    page = unescape(write_report(tmp_path).read_text())
    expected = [metric.reason for metric in text.metrics.values()]
    expected += ["Mean shifts", "margin: effect", "p adjusted for 5 edits: flips 1; margin 0.2381"]
    assert [text for text in expected if text not in page] == []
    tables = json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])["sets"]
    [table] = (table for table in tables if table["name"] == "text")
    assert not {"answer", "clean_margin"} & set(table["columns"])
    losses = [row[table["columns"].index("loss (edited)")] for row in table["rows"]]
    assert losses == pytest.approx(np.log1p(np.exp(2 - clean)), rel=1e-3)
    drawn = plot_metrics(text).axes[0].collections[0].get_segments()[0][:, 0]
    assert tuple(drawn) == text.metrics["loss"].interval


def test_figures_draw_the_records():
    effect = handmade_effect(silent=0)
    drawn = {c.get_label(): c.get_offsets().tolist() for c in plot_reach(effect).axes[0].collections}
    changed = [[abs(r.clean_margin), r.reach] for r in effect.records if r.edited_choice != r.clean_choice]
    assert drawn["changed"] == changed
    assert len(drawn["noise floor"]) == len(drawn["changed"]) + len(drawn["same answer"]) == 20
    axes = plot_changes(effect).axes[0]
    assert axes.collections[0].get_segments()[0][:, 0].tolist() == [
        effect.flips.lower(),
        effect.flips.upper(),
    ]
    assert np.allclose(axes.lines[1].get_xdata() * 20, effect.against_controls().control_hits)


def test_a_curve_has_gaps_and_refuses_a_short_line():
    [line] = plot_curve(Curve("t", "x", "y", [1, 2], {"a": [None, 0.5]})).axes[0].lines
    np.testing.assert_array_equal(line.get_xydata(), [[1, np.nan], [2, 0.5]])
    with pytest.raises(ValueError, match="1 values for 2 points"):
        Curve("t", "x", "y", [1, 2], {"a": [0.5]})
