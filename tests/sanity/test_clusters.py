"""Cluster statistics, against hand-worked cases and brute force."""

import json
import math
import random
from itertools import combinations
from statistics import fmean, pstdev

import pytest
from scipy import stats

from studylib.evidence import store
from studylib.evidence.clusters import Clusters
from studylib.evidence.records import Score
from studylib.evidence.scores import Scores
from studylib.evidence.seeds import Seeds, cliffs_delta, is_ascending
from studylib.plugin.study import Study
from studylib.report.recompute.clusters import dominance
from studylib.report.recompute.main import check_study

pytestmark = pytest.mark.cpu


def score(cluster, margin, present=True, choices=("yes", "no")):
    """`margin` is that of yes over no."""
    yes = [choice.strip().lower() for choice in choices].index("yes")
    return Score(
        id="",
        cluster=str(cluster),
        text="",
        choices=choices,
        answer=yes if present else 1 - yes,
        choice=yes if margin > 0 else 1 - yes,
        margin=margin if present else -margin,
        log_probs=(margin - 9, -9.0) if yes == 0 else (-9.0, margin - 9),
    )


def clusters_of(margins):
    """The right answer is yes in the even clusters."""
    records = (score(i, margin, i % 2 == 0) for i, row in enumerate(margins) for margin in row)
    return Clusters.of(Scores(tuple(records)))


def random_margins(seed, clusters=9):
    rng = random.Random(seed)
    centres = [rng.gauss(0, 2) for _ in range(clusters)]
    return [[rng.gauss(centre, 1) for _ in range(rng.randint(2, 7))] for centre in centres]


def test_a_case_worked_by_hand():
    found = clusters_of([[1, 3, 1, 3], [-4, -4, -4, -4], [-1, 1, -1, 1]])
    assert (found.flips.hits, found.flips.n) == (1, 3)
    assert (found.pair_flips.hits, found.pair_flips.n, found.pair_flips.units) == (4, 18, 3)
    assert (found.accuracy.hits, found.accuracy.n, found.accuracy.units) == (10, 12, 3)
    assert found.spread_ratio == pytest.approx((2 / 3) / math.sqrt(56 / 9))
    assert [found.flips_at(threshold).hits for threshold in (-5, 0, 2, 3)] == [0, 1, 1, 0]
    assert found.select_wordings([0, 2]).flips.hits == 0


@pytest.mark.parametrize("seed", range(5))
def test_statistics_equal_brute_force(seed):
    margins = random_margins(seed)
    found = clusters_of(margins)
    pairs = [(a > 0) != (b > 0) for row in margins for a, b in combinations(row, 2)]
    assert found.flips.value == fmean(min(row) < 0 < max(row) for row in margins) == found.flips_at(0).value
    assert found.pair_flips.value == pytest.approx(fmean(pairs))
    assert found.spread_ratio == pytest.approx(fmean(map(pstdev, margins)) / pstdev(map(fmean, margins)))


def test_the_spread_ratio_and_the_sweep_ignore_scale_and_threshold():
    margins = random_margins(0)
    found, moved = clusters_of(margins), clusters_of([[0.1 * m + 5 for m in row] for row in margins])
    assert moved.flips.hits == 0 < found.flips.hits
    assert moved.spread_ratio == pytest.approx(found.spread_ratio)
    assert [rate for _, rate in moved.sweep()] == [rate for _, rate in found.sweep()]


def test_a_constant_answer_never_flips_and_has_no_spread_ratio():
    constant = clusters_of([[1, 1], [1, 1]])
    assert (constant.flips.value, constant.accuracy.value) == (0, 0.5)
    with pytest.raises(ValueError, match="No spread ratio"):
        constant.value("spread_ratio")
    assert "spread_ratio" not in Seeds({"a": [constant]}).summary()


def test_choices_compare_as_text_whatever_their_order():
    records = score(0, 2.0), score(0, 1.0, choices=(" No", " Yes"))
    [cluster] = Clusters.of(Scores(records)).clusters
    assert (cluster.flipped, cluster.margins) == (False, (2, 1))


def test_intervals_resample_clusters_and_not_wordings():
    few, many = (clusters_of([[1] * wordings] * 100) for wordings in (2, 49))
    assert few.interval("accuracy") == many.interval("accuracy")
    assert many.interval("accuracy") == pytest.approx(
        stats.binom.ppf([0.025, 0.975], 100, 0.5) / 100, abs=0.015
    )
    assert clusters_of([[1, 2], [3, 5]]).interval("spread_ratio")[1] == math.inf


def test_a_pair_takes_the_median_of_each_side_or_pushes_toward_a_flip():
    flipped, stable = clusters_of([[3, -9, 1, 2, -1, -2, 4, 5], [-2, -1, -3]]).clusters
    assert flipped.select_pair() == (0, 5)
    assert stable.select_pair() == (9, 10)


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([score(0, 1), score(1, 1)], "fewer than two wordings"),
        ([score(0, 1), score(0, 1, present=False)], "different right answers"),
        ([score(0, 1), score(0, math.nan)], "NaN"),
    ],
)
def test_what_is_no_cluster_is_refused(records, message):
    with pytest.raises(ValueError, match=message):
        Clusters.of(Scores(tuple(records)))


@pytest.mark.parametrize("seed", range(8))
def test_cliffs_delta_equals_enumeration_under_ties(seed):
    rng = random.Random(seed)
    first, second = ([rng.randint(0, 4) + shift for _ in range(rng.randint(1, 5))] for shift in (0, 1))
    values = first + second

    def delta(chosen):
        rest = [value for i, value in enumerate(values) if i not in chosen]
        return fmean((values[i] > b) - (values[i] < b) for i in chosen for b in rest)

    observed = delta(range(len(first)))
    p = fmean(abs(delta(c)) >= abs(observed) for c in combinations(range(len(values)), len(first)))
    expected = pytest.approx({"value": observed, "p": p})
    assert vars(cliffs_delta(first, second)) == expected
    assert dominance(first, second) == expected


def test_an_ordering_is_strict():
    assert is_ascending([[0, 1], [1], [0, 4]])
    assert not is_ascending([[0, 2], [1], [3]])


@pytest.mark.parametrize(("field", "factor"), [("margins", 1.5), ("margins", -1), ("choices", None)])
def test_recompute_agrees_and_notices_a_changed_wording(tmp_path, capsys, field, factor):
    runs = {name: [clusters_of(random_margins(f"{name}{seed}")) for seed in range(3)] for name in "ba"}
    Study(tmp_path).keep("seeds", lambda: Seeds(runs))
    assert check_study(tmp_path) == 0
    path = tmp_path / "records/seeds.json"
    document = json.loads(path.read_text())
    values = document["result"]["runs"]["a"]["$list"][1]["clusters"][0][field]
    values[0] = values[0] * factor if factor else {"yes": "no", "no": "yes"}[values[0]]
    path.write_text(json.dumps(document | {"sha256": store.digest(document["result"])}))
    assert check_study(tmp_path) == 1
    assert ("records give" if factor == 1.5 else "contradict") in capsys.readouterr().out
