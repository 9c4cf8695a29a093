"""Published results on GPT-2 small: the IOI circuit, the subspace illusion and induction heads.

The sources are Wang et al. (2022), Makelov et al. (2023) and Olsson et al. (2022). The margin is the logit of
the indirect object minus that of the subject. docs/results/circuits.md has the method.
"""

import pytest

import studylib as sl
from fixtures.circuits.prompts import TEMPLATES, build_prompts, draw_induction_prompts, draw_sentences
from fixtures.circuits.study import (
    ABC_PROMPTS,
    NAME_MOVERS,
    ORDER_DONORS,
    PROMPTS,
    S_INHIBITION,
    SWAP_DONORS,
    parse_heads,
)

pytestmark = [pytest.mark.small, pytest.mark.paper_model, pytest.mark.xdist_group("circuits")]


def measure_name_mover_knockout(circuits):
    return circuits.measure("name-movers", sl.mean_ablate(NAME_MOVERS, ABC_PROMPTS, positions=[-1]))


def measure_head(circuits, name):
    return circuits.measure(f"head-{name}", sl.patch(parse_heads(name), SWAP_DONORS, positions="all"))


def judge_shift_share(margin, **limits):
    """The shift of each prompt, as a share of the mean clean margin."""
    return sl.judge_mean(margin.shifts / margin.clean, **limits)


def test_the_model_does_the_task(circuits, claim):
    scores = circuits.keep("scores", lambda: circuits.subject.score(PROMPTS))
    margins = [record.margin for record in scores.records]
    claim(
        "GPT-2 prefers the indirect object to the subject",
        kind="F, P",
        published="logit difference 3.56; 99.3% correct",
        measured=f"logit difference {sum(margins) / len(margins):.2f}; {scores.accuracy} correct",
    )
    claim.decide(sl.judge_all(sl.judge_rate(scores.accuracy, above=0.8), sl.judge_mean(margins, above=2)))
    encoded = circuits.subject.encode(PROMPTS)
    assert len({len(tokens.ids) for tokens in encoded}) == len(TEMPLATES)
    assert {len(choice) for tokens in encoded for choice in tokens.choices} == {1}


@pytest.mark.parametrize(
    ("criterion", "knockout", "text", "published"),
    [
        ("sufficiency", "complement", "The 26 heads suffice", "87% of the logit difference"),
        ("necessity", "circuit", "The 26 heads are necessary", None),
    ],
    ids=["sufficiency", "necessity"],
)
def test_the_26_heads_are_the_circuit(circuits, claim, criterion, knockout, text, published):
    check = circuits.verify_circuit()
    effect = getattr(check.knockouts["mean"], knockout)
    margin = effect.metrics["margin"]
    measured = f"{margin.edited / margin.clean:.0%} of the logit difference: {margin.describe_shift()}"
    claim(text, kind="F, P" if published else "F", published=published, measured=measured, evidence=effect)
    claim.decide(getattr(check, criterion))
    assert len(check.components) == 26


@pytest.mark.parametrize("criterion", ["sufficiency", "necessity"])
def test_26_random_heads_fail_the_same_claim(circuits, claim, criterion):
    check = circuits.verify_random_circuit()
    finding = getattr(check, criterion)
    claim(
        f"26 random heads fail the test of {criterion}",
        measured=f"a share of {check.get_share(criterion):z.0%}",
    )
    opposites = {"supported": "contradicted", "contradicted": "supported"}
    claim.decide(sl.Finding(opposites.get(finding.outcome, "inconclusive"), finding.reason))


def test_backup_heads_compensate_for_the_name_movers(circuits, claim):
    margin = measure_name_mover_knockout(circuits).metrics["margin"]
    measured = [f"a change of {margin.shift / margin.clean:+.0%}", margin]
    text = "Knocking out the name movers changes little, as backups take over"
    claim(text, kind="F, P", published="a drop of 5%", measured=measured, expects="compensated")
    claim.decide(sl.judge_verdict(margin, "compensated"))  # which allows a quarter of the direct effect
    claim.decide(judge_shift_share(margin, above=-0.25, below=0.25))


def test_the_name_movers_have_a_large_direct_effect(circuits, claim):
    effect = measure_name_mover_knockout(circuits)
    margin = effect.metrics["margin"]
    measured = f"{margin.clean:.2f} -> {margin.clean + margin.direct_shift:.2f} by the direct path"
    claim("The name movers write most of the logit difference", measured=measured, evidence=effect)
    claim.decide(sl.judge_mean([r.direct_margin / margin.clean for r in effect.records], below=0.5))


@pytest.mark.parametrize(
    ("head", "role", "limits"),
    [
        ("9.9", "a name mover, lowers", {"below": 0}),
        ("8.6", "an S-inhibition head, lowers", {"below": 0}),
        ("10.7", "a negative name mover, raises", {"above": 0}),
    ],
    ids=["9.9", "8.6", "10.7"],
)
def test_a_patched_head_moves_the_logit_difference(circuits, claim, head, role, limits):
    margin = measure_head(circuits, head).metrics["margin"]
    measured = [margin.describe_shift(), margin]
    claim(f"A patch of head {head}, {role} the logit difference", measured=measured)
    claim.decide(sl.judge_all(sl.judge_verdict(margin, "effect"), sl.judge_mean(margin.shifts, **limits)))


def test_a_head_outside_the_circuit_is_null(circuits, claim):
    margin = measure_head(circuits, "11.5").metrics["margin"]
    claim("A patch of head 11.5 changes nothing", measured=[margin.describe_shift(), margin], expects="null")


@pytest.mark.parametrize("side", [sl.Key, sl.Value], ids=["key", "value"])
def test_s_inhibition_heads_act_through_the_name_movers_queries(circuits, claim, side):
    def measure_path(kind, controls):
        edit = sl.path_patch(S_INHIBITION, [kind(h.layer, h.index) for h in NAME_MOVERS], SWAP_DONORS)
        return circuits.measure(f"path-to-{kind.__name__.lower()}", edit, controls=controls).metrics["margin"]

    query, other = measure_path(sl.Query, 20), measure_path(side, 0)
    name, claim.model = (
        side.__name__.lower(),
        "",
    )  # not a replication: the paper's donors have unrelated names
    claim(
        f"S-inhibition heads act through the name movers' queries, not their {name}s",
        published="by path patching",
        measured=[f"query {query.describe_shift()}", f"{name} {other.shift:+.3f}", query],
    )
    excess = -query.shifts - 10 * abs(other.shifts)
    claim.decide(sl.judge_all(sl.judge_verdict(query, "effect"), sl.judge_mean(excess, above=0)))


def test_knocking_out_the_s_inhibition_heads_removes_most_of_the_logit_difference(circuits, claim):
    edit = sl.mean_ablate(S_INHIBITION, ABC_PROMPTS, positions=[-1])
    margin = circuits.measure("s-inhibition", edit).metrics["margin"]
    claim("The task needs the S-inhibition heads", measured=[margin.describe_shift(), margin])
    claim.decide(sl.judge_all(sl.judge_verdict(margin, "effect"), judge_shift_share(margin, below=-0.5)))


def test_the_largest_cells_of_the_head_grid_are_in_the_circuit(circuits, claim):
    def compute():
        grid = sl.measure_grid(circuits.subject, PROMPTS[:8], SWAP_DONORS[:8], over="heads")
        return sl.confirm_cells(circuits.subject, grid, PROMPTS[8:20], SWAP_DONORS[8:20], count=2)

    grid = circuits.keep("grid-heads", compute)
    largest = [sl.Head(*cell) for cell in grid.find_largest(5)]
    measured = f"largest {largest}; confirmed on held-out prompts {grid.confirmed_cells}"
    claim("A search of all 144 heads finds heads of the circuit", measured=measured, evidence=grid.tests)
    is_found = bool(grid.confirmed_cells) and set(largest) <= circuits.build_circuit().keys()
    claim.decide(sl.judge_fact(is_found, "the five largest are among the 26, and a tested one is confirmed"))


def test_the_signal_moves_from_the_second_mention_to_the_last_token(circuits, claim):
    sentences = draw_sentences(8, seed=4, templates=TEMPLATES[:1])
    prompts, donors = build_prompts(sentences), build_prompts(sentences, swap=True)
    grid = circuits.keep(
        "grid-positions", lambda: sl.measure_grid(circuits.subject, prompts, donors, over="positions")
    )
    mention, last = grid.shares[:, -5], grid.shares[:, -1]
    measured = f"second mention {mention[4]:.0%} after block 4; last token {last[9]:.0%} after block 9"
    claim("The repeated name's signal moves to the last token in blocks 5 to 9", measured=measured)
    shares = grid.prompt_shifts / grid.total.metrics["margin"].shifts
    for layer, present, absent in ((4, -5, -1), (9, -1, -5)):
        claim.decide(sl.judge_mean(shares[layer, present], above=0.5))
        claim.decide(sl.judge_mean(shares[layer, absent], below=0.5))


@pytest.mark.parametrize(
    ("name", "published"), [("full", -0.72), ("mean-difference", -0.65)], ids=["full", "mean-difference"]
)
def test_a_patch_of_the_name_order_reverses_the_answer(circuits, claim, name, published):
    direction = None if name == "full" else circuits.fit_mean_difference()
    effect = circuits.measure(f"order-{name}", sl.patch(8, ORDER_DONORS, direction=direction))
    margin = effect.metrics["margin"]
    text = f"A {name} patch of the name order after block 8 removes the logit difference"
    claim(text, kind="F, P", published=f"3.36 -> {published}", measured=[margin.describe_shift(), margin])
    claim.decide(sl.judge_all(sl.judge_verdict(margin, "effect"), judge_shift_share(margin, below=-0.75)))


def test_a_direction_fitted_in_mlp_8_is_an_illusion(circuits, claim):
    def compute():
        direction = circuits.fit_hidden_direction()
        return sl.check_subspace(circuits.subject, sl.MLPHidden(8), direction, PROMPTS, ORDER_DONORS)

    check = circuits.keep("subspace", compute)
    direction, row_space = check.direction.metrics["margin"], check.row_space.metrics["margin"]
    drops = [-margin.shift / margin.clean for margin in (direction, row_space)]
    template = "a drop of {:.1%}, and of {:.1%} without the null space"
    text = "A direction fitted in MLP 8 acts mostly through the null space"
    claim.model = ""  # not a replication: the paper trains its direction
    claim(text, kind="F, P", published=template.format(0.459, 0.132), measured=template.format(*drops))
    claim.decide(sl.judge_all(sl.judge_verdict(direction, "effect"), check.illusion))


def test_induction_heads_predict_a_repeated_word(circuits, claim):
    edit = sl.zero_ablate(parse_heads("5.1 5.5 6.9 7.2 7.10"), positions="last")
    effect = circuits.measure("induction", edit, draw_induction_prompts(32, seed=5))
    loss, top1 = effect.metrics["loss"], effect.metrics["top1"]
    measured = [f"loss {loss.describe_shift()}", f"top token {top1.clean:.0%} -> {top1.edited:.0%}", loss]
    claim("Zeroing five induction heads raises the loss on a repeated word", measured=measured)
    claim.decide(sl.judge_all(sl.judge_verdict(loss, "effect"), sl.judge_mean(loss.shifts, above=0)))


def test_the_records_are_as_pinned(circuits, pinned):
    """Margins only, and the verdict on each: the top token's verdict can turn on one near-tie."""
    knockouts = circuits.verify_circuit().knockouts["mean"]
    effects = {"circuit alone": knockouts.complement, "name movers": measure_name_mover_knockout(circuits)}
    effects |= {f"head {name}": measure_head(circuits, name) for name in ("9.9", "10.7")}
    margins = {name: effect.metrics["margin"] for name, effect in effects.items()}
    assert [{"edit": name, "verdict": m.verdict, "shifts": m.shifts} for name, m in margins.items()] == pinned
