"""Grids, circuit checks and the subspace check, against planted ground truth and plain hooks."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

import studylib as sl
from fixtures.circuits import planted
from fixtures.circuits.planted import BACKUP, BYSTANDER, HIDDEN, INERT, MOVER, build_donors, build_prompts
from fixtures.tiny import tiny_model, tiny_subject, tiny_tokenizer
from studylib.evidence import store
from studylib.plugin.claims import Claim
from studylib.plugin.study import Study
from studylib.report.page import Contents
from tests.sanity import hook_oracle

pytestmark = pytest.mark.cpu
PROMPTS, DONORS = build_prompts(16), build_donors(16)
HELD_OUT = build_prompts(16, 100), build_donors(16, 100)
REFERENCE = [sl.Prompt("neutral")]
TEXTS = [sl.Prompt(text, ("a", "b"), 0) for text in ("abcd", "abef")]
TEXT_DONORS = [sl.Prompt(text) for text in ("abdc", "ahef")]


@pytest.fixture(scope="module")
def subject():
    return planted.build_subject()


@pytest.fixture(scope="module")
def grid(subject):
    return sl.confirm_cells(
        subject, sl.measure_grid(subject, PROMPTS, DONORS, over="heads"), *HELD_OUT, count=2
    )


@pytest.fixture(scope="module")
def circuit(subject):
    return sl.verify_circuit(subject, [MOVER], PROMPTS, REFERENCE)


@pytest.fixture(scope="module")
def subspace(subject):
    direction = torch.eye(64)[[planted.DISCONNECTED_UNIT, planted.DORMANT_UNIT]].sum(0)
    return sl.check_subspace(subject, HIDDEN, direction, PROMPTS, DONORS)


@pytest.fixture(scope="module")
def negligible_subspace(subject):
    direction = torch.eye(64)[planted.DISCONNECTED_UNIT] + 0.002 * torch.eye(64)[planted.DORMANT_UNIT]
    return sl.check_subspace(subject, HIDDEN, direction, PROMPTS, DONORS)


@pytest.fixture(scope="module")
def multi_token_grid():
    prompt = replace(TEXTS[1], choices=("ab", "ba"))
    return sl.measure_grid(tiny_subject("llama"), [prompt], TEXT_DONORS[1:], over="mlps")


def assign_rows(rows, values):
    def assign(x):
        x = x.clone()
        x[rows] = values[rows]
        return x

    return assign


def compute_patched_margin(subject, prompt, donor, rows_by_point):
    ids = list(subject.encode([donor])[0].ids)
    changes = [
        (p, assign_rows(rows, hook_oracle.read(subject.model, ids, p))) for p, rows in rows_by_point.items()
    ]
    return hook_oracle.compute_margin(subject.model, subject.tokenizer, prompt, changes)


@pytest.mark.parametrize(("family", "over"), [("gpt2", "heads"), ("gemma2", "mlps")])
def test_each_cell_equals_a_plain_hook(family, over):
    subject = tiny_subject(family)
    grid = sl.measure_grid(subject, TEXTS, TEXT_DONORS, over=over)
    assert grid.shifts.shape == (4, 4 if over == "heads" else 1)
    for layer, column in np.ndindex(grid.shifts.shape):
        point = sl.Head(layer, column) if over == "heads" else sl.MLP(layer)
        expected = [
            compute_patched_margin(subject, *pair, {point: slice(None)})
            - compute_patched_margin(subject, *pair, {})
            for pair in zip(TEXTS, TEXT_DONORS, strict=True)
        ]
        assert grid.prompt_shifts[layer][column] == pytest.approx(expected, abs=1e-4)


def test_a_grid_over_positions_runs_from_the_changed_token_to_the_last():
    subject, prompt, donor = tiny_subject("llama"), TEXTS[1], TEXT_DONORS[1]
    grid = sl.measure_grid(subject, [prompt], [donor], over="positions")
    clean, swapped = (
        subject.score([replace(prompt, text=p.text)]).records[0].margin for p in (prompt, donor)
    )
    assert grid.labels[3] == "3 b"
    assert not np.any(np.array(grid.passing_counts)[:, :3])
    assert grid.shifts[-1, -1] == pytest.approx(swapped - clean, abs=1e-4)
    assert grid.shares[-1] == pytest.approx(np.eye(len(grid.labels))[-1], abs=1e-3)
    tail = sl.measure_grid(subject, [prompt], [donor], over="positions", positions=range(-2, 0))
    assert tail.shifts == pytest.approx(grid.shifts[:, -2:], abs=1e-4)


def test_the_grid_finds_and_confirms_only_the_planted_head(grid):
    expected = np.zeros((4, planted.HEAD_COUNT))
    expected[MOVER.layer, MOVER.index] = 1
    assert grid.shares == pytest.approx(expected, abs=0.01)
    assert grid.tested_cells == ((0, 1), (BYSTANDER.layer, BYSTANDER.index))
    assert grid.confirmed_cells == [(0, 1)]
    assert grid.tests[0].metrics["margin"].adjusted_p_value == pytest.approx(2 / 40)
    assert grid._repr_png_().startswith(b"\x89PNG")


def test_a_cell_that_changes_sign_on_held_out_prompts_is_not_confirmed(subject, grid):
    opposite = [replace(prompt, answer=1 - prompt.answer) for prompt in HELD_OUT[0]]
    tested = sl.confirm_cells(subject, grid, opposite, HELD_OUT[1], count=1)
    assert (tested.tests[0].metrics["margin"].verdict, tested.confirmed_cells) == ("effect", [])


def test_held_out_prompts_share_no_prompt_or_cluster_with_the_grid(subject):
    prompts = [replace(prompt, cluster=prompt.id) for prompt in PROMPTS]
    grid = sl.measure_grid(subject, prompts, DONORS, over="heads", positions="last")
    for leaked in (replace(PROMPTS[3], id="leaked"), replace(HELD_OUT[0][0], id="leaked", cluster="item3")):
        with pytest.raises(ValueError, match="'leaked' is not held out"):
            sl.confirm_cells(subject, grid, [leaked], DONORS[:1])


def test_a_donor_of_the_grid_is_not_held_out(subject):
    prompts, donors = PROMPTS[::2], PROMPTS[1::2]
    grid = sl.measure_grid(subject, prompts, donors, over="heads")
    with pytest.raises(ValueError, match="is not held out"):
        sl.confirm_cells(subject, grid, donors, prompts)


def test_held_out_prompts_of_another_length_need_their_own_columns(subject):
    grid = sl.measure_grid(subject, PROMPTS, DONORS, over="positions")
    longer = [[replace(p, text=f"hm {p.text}") for p in prompts] for prompts in HELD_OUT]
    with pytest.raises(ValueError, match="selects 3 tokens of the held-out prompts, but the grid has 2"):
        sl.confirm_cells(subject, grid, *longer, count=1)
    assert sl.confirm_cells(subject, grid, *longer, count=1, positions=[0, 2]).confirmed_cells


def test_a_total_that_is_not_the_donors_value_gives_no_shares(multi_token_grid):
    subject = tiny_subject("llama")
    [donor] = subject.score([replace(TEXT_DONORS[1], choices=("ab", "ba"), answer=0)]).records
    assert multi_token_grid.total.metrics["margin"].edited != pytest.approx(donor.margin, abs=0.01)
    text_grid = sl.measure_grid(subject, ["abcd"], ["hhhhh"], over="mlps", metric="kl", positions=[-2, -1])
    for grid in (multi_token_grid, text_grid):
        with pytest.raises(sl.InvalidIntervention, match="to the donors' value"):
            _ = grid.shares
        assert "recovered" not in repr(grid)


def test_shifts_that_cancel_have_no_share(subject):
    grid = sl.measure_grid(subject, [replace(p, answer=0) for p in PROMPTS], DONORS, over="heads")
    with pytest.raises(sl.InvalidIntervention, match="not clearly different from zero"):
        _ = grid.shares
    assert grid.summary()["shares"] is None
    assert "recovered" not in repr(grid)


@pytest.mark.parametrize("seed", range(3))
def test_compensated_is_found_on_a_planted_backup_and_never_on_an_inert_head(seed):
    edits = [
        edit
        for head in (MOVER, INERT, BYSTANDER)
        for edit in (sl.zero_ablate(head), sl.mean_ablate(head, REFERENCE), sl.patch(head, DONORS))
    ]
    for has_backup, expected in ((True, "compensated"), (False, "effect")):
        effects = planted.build_subject(backup=has_backup, seed=seed).compare(edits, PROMPTS)
        assert [effect.metrics["margin"].verdict for effect in effects[:3]] == [expected] * 3
        assert {effect.metrics["margin"].verdict for effect in effects[3:]} <= {"null", "no-op"}
        assert effects[-1].metrics["margin"].verdict == "null"


@pytest.mark.parametrize(
    ("head", "verdict", "outcome"), [(MOVER, "compensated", "holds"), (sl.Head(3, 0), "no-op", "failed")]
)
def test_an_exact_backup_is_compensated_as_an_effect_too(head, verdict, outcome, tmp_path):
    effect = planted.build_subject(backup=True).measure(sl.zero_ablate(head), PROMPTS)
    assert not any(record.passed for record in effect.records)
    assert effect.verdict == effect.metrics["margin"].verdict == verdict
    assert f"{verdict}: " in repr(effect)
    (claim := Claim())("The head has a backup", evidence=effect)
    assert claim.get_outcomes(None)[0][0] == outcome
    Study(tmp_path).keep("effect", lambda: effect, inputs=verdict)
    assert subprocess.run([sys.executable, "-I", "-S", tmp_path / "recompute.py"]).returncode == 0
    (contents := Contents("effect")).add(store.read(tmp_path / "records" / "effect.json"), "effect")
    assert contents.blocks[0]["effect"].verdict == verdict


def test_plain_text_references_are_resampled_as_plain_text():
    subject, ablations = tiny_subject("llama"), ["mean", "resample"]
    check = sl.verify_circuit(
        subject, [sl.MLP(0)], ["abcd"], ["hbcd"], metric="kl", controls=0, ablations=ablations
    )
    assert check.get_share("necessity", "resample") == pytest.approx(check.lost_share, abs=1e-3)


def test_the_planted_circuit_is_sufficient_and_necessary(circuit):
    assert (circuit.kept_share, circuit.lost_share) == pytest.approx((1, 1), abs=0.01)
    assert (circuit.sufficiency.outcome, circuit.necessity.outcome) == ("supported", "supported")
    assert circuit.get_random_shares("sufficiency") == pytest.approx([0] * 20, abs=0.01)
    assert circuit.disagreements == []


@pytest.mark.parametrize(
    ("components", "has_backup", "expected"),
    [
        ([INERT, BYSTANDER], False, ("contradicted", "contradicted")),
        ({MOVER: [0]}, False, ("contradicted", "contradicted")),
        ({MOVER: "last"}, False, ("inconclusive", "inconclusive")),  # for want of random sets
        ([MOVER], True, ("inconclusive", "contradicted")),
        ([MOVER, BACKUP], True, ("inconclusive", "inconclusive")),
    ],
)
def test_other_circuits_are_not_supported(components, has_backup, expected):
    subject = planted.build_subject(backup=has_backup)
    check = sl.verify_circuit(subject, components, PROMPTS, REFERENCE, controls=0, ablations=["mean"])
    assert (check.sufficiency.outcome, check.necessity.outcome) == expected


def test_ablations_disagree_on_a_head_whose_output_is_constant():
    """The head cancels a bias towards "yes". A mean or a resampled output does so too, but zero does not."""
    subject = planted.build_subject()
    model, prompts = subject.model, build_prompts(32)[1::2]
    model.model.embed_tokens.weight.data[:, planted.ANSWER] = -1
    attention = model.model.layers[3].self_attn
    attention.v_proj.weight.data[0, planted.BIAS], attention.o_proj.weight.data[planted.ANSWER, 0] = -0.03, 1
    check = sl.verify_circuit(subject, [MOVER], prompts, REFERENCE, controls=0)
    assert check.disagreements == ["sufficiency", "necessity"]
    assert check.get_share("sufficiency", "resample") == pytest.approx(1, abs=0.02)
    assert check.get_share("sufficiency", "zero") == pytest.approx(1 / 3.7, abs=0.02)
    assert "the ablations disagree" in repr(check)


def test_the_knockouts_of_a_circuit_with_positions_equal_plain_hooks():
    subject, prompt, donor = tiny_subject("gpt2"), TEXTS[1], TEXT_DONORS[1]
    circuit = {sl.Head(1, 2): [4, 5], sl.MLP(2): "last", sl.Head(0, 0): "all"}
    check = sl.verify_circuit(subject, circuit, [prompt], [donor], controls=0, ablations=["mean", "resample"])
    inside = {sl.Head(1, 2): [4, 5], sl.MLP(2): [7], sl.Head(0, 0): list(range(8))}
    points = [*(sl.Head(*cell) for cell in np.ndindex(4, 4)), *map(sl.MLP, range(4))]
    outside = {point: sorted(set(range(8)) - set(inside.get(point, ()))) for point in points}
    for knockouts in check.knockouts.values():
        for effect, rows in ((knockouts.circuit, inside), (knockouts.complement, outside)):
            expected = compute_patched_margin(subject, prompt, donor, rows)
            assert effect.records[0].edited_margin == pytest.approx(expected, abs=1e-4)


def test_a_planted_illusion_acts_wholly_through_the_null_space(subspace):
    assert subspace.direction.metrics["margin"].verdict == "effect"
    assert subspace.row_space.verdict == subspace.whole_layer.verdict == "no-op"
    assert (subspace.null_space_share, subspace.null_space_norm) == pytest.approx((1, 0.5**0.5), abs=1e-3)
    assert subspace.illusion.outcome == "supported"


def test_a_direction_with_a_null_effect_is_not_shown_to_be_an_illusion(negligible_subspace):
    assert negligible_subspace.direction.metrics["margin"].verdict == "null"
    assert negligible_subspace.null_space_share == pytest.approx(1, abs=0.01)
    assert negligible_subspace.illusion.outcome == "inconclusive"


def test_a_direction_that_the_mlp_uses_is_no_illusion():
    subject = planted.build_subject()
    subject.model.model.layers[2].mlp.down_proj.weight.data[planted.ANSWER, :2] = torch.tensor([1.0, 0.0])
    check = sl.check_subspace(subject, HIDDEN, torch.eye(64)[0], PROMPTS, DONORS, controls=0)
    assert (check.null_space_share, check.illusion.outcome) == (pytest.approx(0, abs=1e-3), "contradicted")


@pytest.mark.parametrize("kind", ["conv1d", "adapter"])
def test_the_null_space_is_that_of_the_effective_output_matrix(kind):
    if kind == "conv1d":
        model = tiny_model("gpt2", n_inner=64)
        matrix = model.transformer.h[1].mlp.c_proj.weight.data.T
    else:
        import peft

        config = peft.LoraConfig(target_modules=["down_proj"], init_lora_weights=False, lora_dropout=0.5)
        model = peft.get_peft_model(tiny_model("llama"), config).train()
        module = model.base_model.model.model.layers[1].mlp.down_proj
        matrix = (module.weight + module.get_delta_weight("default")).data
    direction = np.linspace(-1, 2, 64)
    residual = direction - (matrix.double().pinverse() @ matrix.double()).numpy() @ direction
    subject = sl.Subject(model, tiny_tokenizer())
    check = sl.check_subspace(subject, sl.MLPHidden(1), direction, TEXTS, TEXT_DONORS, controls=0)
    assert check.null_space_norm == pytest.approx(
        np.linalg.norm(residual) / np.linalg.norm(direction), abs=1e-4
    )
    with pytest.raises(ValueError, match="lies in the null space"):
        sl.check_subspace(subject, sl.MLPHidden(1), residual, TEXTS, TEXT_DONORS)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: sl.measure_grid(s, PROMPTS, DONORS, over="neurons"), "over must be one of"),
        (lambda s: sl.measure_grid(s, PROMPTS, DONORS, over="heads", metric="logit"), "not 'logit'"),
        (lambda s: sl.measure_grid(s, PROMPTS, DONORS[:3], over="heads"), "3 donors for 16 prompts"),
        (lambda s: sl.measure_grid(s, PROMPTS, PROMPTS, over="heads"), "None of the 64 patches"),
        (lambda s: sl.measure_grid(s, PROMPTS, DONORS, over="positions", positions=[2]), "into 2 tokens"),
        (lambda s: sl.measure_grid(s, ["hm", "hm hm"], DONORS, over="positions", metric="kl"), "one length"),
        (lambda s: sl.verify_circuit(s, [1], PROMPTS, REFERENCE), "Head, Attention or MLP, not layer 1"),
        (lambda s: sl.verify_circuit(s, [MOVER, sl.Attention(1)], PROMPTS, REFERENCE), "both Head and"),
        (lambda s: sl.verify_circuit(s, [sl.Head(0, 16)], PROMPTS, REFERENCE), "has heads 0 to 15"),
        (lambda s: sl.verify_circuit(s, [MOVER], PROMPTS, ["hm hm"]), "no other prompt of that length"),
        (lambda s: sl.verify_circuit(s, [MOVER], PROMPTS, REFERENCE, ablations="mean"), "ablations must"),
        (lambda s: sl.verify_circuit(s, [sl.MLP(0)], PROMPTS, REFERENCE, controls=0), "no share of a total"),
        (lambda s: sl.check_subspace(s, HIDDEN, torch.ones(32), PROMPTS, DONORS), "has width 64"),
        (lambda s: sl.check_subspace(s, sl.MLP(2), torch.ones(32), PROMPTS, DONORS), "must be an MLPHidden"),
    ],
)
def test_bad_input_is_named(subject, call, message):
    with pytest.raises((ValueError, TypeError, sl.InvalidIntervention), match=message):
        call(subject)


@pytest.mark.parametrize(
    ("name", "tamper"),
    [
        ("grid", lambda node: node["prompt_shifts"]["$list"][0]["$list"][1]["$list"].__setitem__(0, 9.0)),
        ("grid", lambda node: node["$summary"]["confirmed_cells"].append([2, 3])),
        ("circuit", lambda node: node["random_shifts"]["necessity"]["$list"].pop()),
        ("circuit", lambda node: node["$summary"].update(necessity="contradicted")),
        ("subspace", lambda node: node["$summary"].update(null_space_share=0.3)),
        ("negligible_subspace", lambda node: node["$summary"].update(illusion="supported")),
        ("multi_token_grid", lambda node: node.update(has_donor_total=True)),
    ],
)
def test_a_result_is_stored_shown_and_recomputed(name, tamper, request, tmp_path):
    result, path = request.getfixturevalue(name), tmp_path / "records" / "result.json"
    assert repr(Study(tmp_path).keep("result", lambda: result, inputs=name)) == repr(result)
    command = [sys.executable, "-I", "-S", tmp_path / "recompute.py"]
    assert subprocess.run(command).returncode == 0
    (contents := Contents(name)).add(node := store.read(path), name)
    assert [(block["text"], len(block["figures"])) for block in contents.blocks] == [(repr(result), 1)]
    tamper(node)
    store.write(node, path)
    assert subprocess.run(command).returncode == 1
