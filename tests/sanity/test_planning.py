"""Plans against closed forms and brute force, and corrections against their definitions."""

import math
from itertools import combinations, count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from studylib.evidence.effect import Effect
from studylib.evidence.planning import adjust, controls_needed, correct, flips_needed, prompts_needed
from studylib.evidence.records import Record
from studylib.evidence.stats import Rate

pytestmark = pytest.mark.cpu


def effect(flips, controls, *, control_flips=0, status="strong"):
    """Of 16 right answers, the edit flips the first `flips` and every control the first `control_flips`."""
    numbers = dict.fromkeys(
        ["clean_margin", "edited_margin", "logit_delta", "reach", "noise", "floor", "size", "mass"], 1.0
    )
    records = (
        Record(
            id=str(i),
            cluster=str(i),
            text="q",
            choices=("a", "b"),
            answer=0,
            status=status,
            clean_choice=0,
            edited_choice=int(i < flips),
            control_choices=(int(i < control_flips),) * controls,
            **numbers,
        )
        for i in range(16)
    )
    return Effect("edit", tuple(records))


@pytest.mark.parametrize("tests", [1, 20])
@pytest.mark.parametrize("bound", [0.5, 0.1, 0.02, 1e-4])
def test_with_no_hits_the_closed_form_holds(bound, tests):
    n = prompts_needed(bound, tests=tests)
    assert n == math.ceil(math.log(0.05 / tests) / math.log(1 - bound))
    assert Rate(0, n).upper(1 - 0.05 / tests) < bound <= Rate(0, n - 1).upper(1 - 0.05 / tests)


@pytest.mark.parametrize(("bound", "rate", "power"), [(0.1, 0.02, 0.8), (0.3, 0.1, 0.9), (0.5, 0.3, 0.5)])
def test_with_a_true_rate_it_is_the_first_size_that_has_the_power(bound, rate, power):
    def chance(n):
        hits = range(n + 1)
        return stats.binom.pmf(hits, n, rate)[stats.binom.cdf(hits, n, bound) < 0.05].sum()

    assert prompts_needed(bound, rate=rate, power=power) == next(n for n in count(1) if chance(n) >= power)


def test_prompts_that_do_not_count_and_clusters_raise_the_number():
    assert prompts_needed(0.02, counted=0.25) == 4 * 149
    n = prompts_needed(0.1, cluster_size=3)
    bounds = [Rate.of([False] * size, [i // 3 for i in range(size)]).upper() for size in (n, n - 3)]
    assert bounds[0] < 0.1 < bounds[1]


@settings(derandomize=True, max_examples=30, deadline=None, database=None)
@given(st.lists(st.floats(0, 1), min_size=1, max_size=6))
def test_adjusted_p_values_meet_their_definitions(p):
    subsets = [s for size in range(1, len(p) + 1) for s in combinations(range(len(p)), size)]
    closed = [min(1, max(len(s) * min(p[j] for j in s) for s in subsets if i in s)) for i in range(len(p))]
    assert adjust(p) == pytest.approx(closed)
    step_up = [min(len(p) * t / sum(q <= t for q in p) for t in p if t >= own) for own in p]
    assert adjust(p, "fdr") == pytest.approx(step_up)


@pytest.mark.parametrize("tests", [1, 3, 7, 12])
def test_the_planned_controls_and_flips_are_just_enough(tests):
    controls, flips, rest = controls_needed(tests), flips_needed(tests), [effect(0, 0)] * (tests - 1)
    assert controls == 20 * tests - 1
    assert correct([effect(flips, controls), *rest])[0].outcome == "effect"
    assert correct([effect(flips - 1, controls), *rest])[0].outcome == "not significant"
    short = correct([effect(flips, controls - 1), *rest])[0]
    assert short.outcome == "uncontrolled"
    assert f"{controls - 1} of the {controls} controls" in short.reason


def test_several_discoveries_need_fewer_controls_under_fdr():
    controls = controls_needed(6, discoveries=3)
    for used, method, found in [(controls, "fdr", 3), (controls - 1, "fdr", 0), (controls, "holm", 0)]:
        family = correct([effect(16, used)] * 3 + [effect(0, used)] * 3, method=method)
        assert sum(each.outcome == "effect" for each in family) == found


def test_a_no_op_stays_in_the_family_and_a_matched_control_is_no_shortage():
    family = correct([effect(16, 59), effect(0, 59, status="silent"), effect(16, 5, control_flips=16)])
    assert [each.outcome for each in family] == ["effect", "untested", "not significant"]
    assert family[0].adjusted == 0.05
    assert correct([effect(16, 59)], change="conversion")[0].outcome == "untested"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: prompts_needed(2), "bound must lie"),
        (lambda: prompts_needed(0.1, rate=0.1), "below the bound"),
        (lambda: prompts_needed(0.1, rate=0.09999), "too close"),
        (lambda: prompts_needed(0.1, counted=0), "counted"),
        (lambda: controls_needed(0), "tests must be"),
        (lambda: flips_needed(2, discoveries=3), "3 discoveries"),
        (lambda: adjust([math.nan]), "from 0 to 1"),
        (lambda: adjust([0.1], "sidak"), "method"),
        (lambda: correct([effect(1, 1)], change="flip"), "change"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
