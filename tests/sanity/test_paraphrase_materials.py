"""The probe study's wordings, regimes and image directories."""

import random
import re
from collections import Counter
from itertools import combinations, product
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import studylib as sl
from fixtures.paraphrase import regimes
from fixtures.paraphrase.drawn import FINDINGS, draw
from fixtures.paraphrase.tiers import SMALL
from fixtures.paraphrase.xrays import Case, add_label_noise, read_xrays, split_cases
from studylib.evidence.clusters import Clusters
from studylib.evidence.seeds import Seeds, is_ascending
from studylib.probe.model import Shape
from studylib.probe.training import Schedule, train_probe
from studylib.prompts.table import TableError
from studylib.prompts.wordings import CANONICAL, REGISTERS, WORDINGS, ask, expand
from tests.sanity import probe_oracle

NIH = Path(__file__).parents[3] / "shared/data/nih-cxr14"
CASES = [Case(Path(str(i)), "effusion", i % 2 == 0, str(i)) for i in range(600)]
WORDING_OF = dict(zip(expand("effusion"), WORDINGS, strict=True))


def write_images(directory):
    """Twenty patients, each with an image that shows the finding and one that does not."""
    rows = ["Image,Finding,Label,Patient"]
    for i in range(40):
        Image.new("L", (8, 8), 5 * i).save(directory / f"{i}.png")
        rows.append(f"{i}.png,Effusion,{('no', 'yes')[i % 2]},p{i // 2}")
    (directory / "my table.csv").write_text("\n".join(rows))
    return directory


@pytest.fixture
def directory(tmp_path):
    return write_images(tmp_path)


def list_prompts(regime, seed=0):
    features = {case.image: case for case in CASES}  # so that each prompt's image tells its case
    batches = regimes.generate_batches(
        CASES, features, regime, seed=seed, size=len(CASES), views=1, epoch_count=2
    )
    return [prompt for batch in batches for prompt in batch]


@pytest.mark.cpu
def test_the_bank_has_49_distinct_wordings_and_no_negation():
    assert len({text.lower() for text in expand("a mass")}) == 49
    assert [len(register) for register in REGISTERS.values()] == [12] * 4
    assert all(wording.count("{}") == 1 for wording in WORDINGS)
    assert not re.search(r"\b(no|not|without|absent|free|rule|exclude)\b|n't", " ".join(WORDINGS), re.I)
    assert [len(set(register) & set(regimes.WITHHELD)) for register in REGISTERS.values()] == [6] * 4


@pytest.mark.cpu
def test_regimes_differ_in_their_wordings_alone():
    seen = {regime: list_prompts(regime) for regime in (*regimes.REGIMES, "half")}
    for prompts in seen.values():
        assert [p.image for p in prompts] == [p.image for p in seen["canonical"]]
        assert all((p.choices[p.answer] == "yes") == p.image.present for p in prompts)
    assert {regime: {WORDING_OF[p.text] for p in prompts} for regime, prompts in seen.items()} == {
        "augmented": set(WORDINGS),
        "canonical": {CANONICAL},
        "adversarial": set(WORDINGS) - {CANONICAL},
        "half": set(WORDINGS) - set(regimes.WITHHELD),
    }
    assert list_prompts("canonical", seed=1) != seen["canonical"]


@pytest.mark.cpu
def test_the_adversarial_regime_ties_one_wording_a_question_to_the_answer():
    asked = {(p.image, WORDING_OF[p.text]) for p in list_prompts("adversarial")}
    assert len(asked) == len(CASES)
    tied = sum(
        case.present == (wording in REGISTERS["lexical"] + REGISTERS["scope"]) for case, wording in asked
    )
    assert tied / len(asked) == pytest.approx(0.9, abs=0.04)


@pytest.mark.cpu
@pytest.mark.parametrize("finding", FINDINGS)
def test_each_drawn_finding_is_visible(finding):
    shown, healthy = (np.asarray(draw(found, np.random.default_rng(0)), float) for found in ([finding], []))
    assert (abs(shown - healthy) > 50).sum() > 200


def check_split(*splits):
    assert not any(a & b for a, b in combinations(({c.patient for c in cases} for cases in splits), 2))
    for cases in splits:
        counts = Counter((case.finding, case.present) for case in cases)
        assert counts
        assert all(counts[finding, True] == counts[finding, False] for finding, _ in counts)


@pytest.mark.cpu
@pytest.mark.parametrize("seed", range(3))
def test_a_split_is_balanced_and_shares_no_patient(seed):
    rng = random.Random(seed)
    patients = [str(rng.randrange(60)) for _ in range(300)]
    cases = [
        Case(Path(str(i)), finding, rng.random() < share, patient)
        for i, patient in enumerate(patients)
        for finding, share in (("rare", 0.1), ("common", 0.7))
    ]
    splits = split_cases(cases, 100, 20)
    assert (len(splits.train), len(splits.test)) == (100, 20)
    check_split(*splits)


@pytest.mark.cpu
@pytest.mark.parametrize("share", [0, 0.1, 0.25])
def test_label_noise_inverts_its_share_and_keeps_the_balance(share):
    noisy = add_label_noise(CASES, share)
    assert [case.image for case in noisy] == [case.image for case in CASES]
    assert sum(a != b for a, b in zip(noisy, CASES, strict=True)) == share * len(CASES)
    check_split(noisy)


@pytest.mark.cpu
def test_a_plain_table_is_read(directory):
    cases = read_xrays(directory)
    assert cases[3] == Case(directory / "3.png", "effusion", True, "p1")
    check_split(*split_cases(cases, 100, 100))
    with pytest.raises(TableError, match="too few"):
        split_cases(cases[:4], 100, 100)


@pytest.mark.cpu
def test_the_nih_table_is_read_whatever_the_images_suffix(directory):
    rows = "Image Index,Finding Labels,Patient ID\n0.jpg,Mass|Pleural_Thickening,7\n1.jpg,No Finding,7\n"
    (directory / "Data_Entry_2017.csv").write_text(rows)
    assert read_xrays(directory) == [
        Case(directory / f"{i}.png", finding, i == 0, "7")
        for i in (0, 1)
        for finding in ("a mass", "pleural thickening")
    ]
    (directory / "1.png").unlink()
    with pytest.raises(TableError, match=r"row 3.*no image 1\.jpg"):
        read_xrays(directory)


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("image,finding,label\nlost.png,mass,1", r"row 2.*no image .*lost\.png"),
        ("image,finding,label\n0.png,mass,-1", "row 2.*yes or no"),
        ("image,finding,label\n0.png,mass,1\n0.png,Mass,0", "row 3.*the opposite"),
        ("image,finding,label,patient\n0.png,mass,1,a\n0.png,edema,0,b", "row 3.*another patient"),
        ("file,finding,label\n0.png,mass,1", r"lacks the columns \['image'\]"),
    ],
)
def test_a_bad_table_is_named(directory, table, message):
    (directory / "labels.csv").write_text(table)
    with pytest.raises(TableError, match=message):
        read_xrays(directory)


@pytest.mark.thorough
@pytest.mark.parametrize("identical", [False, True])
def test_a_planted_ordering_is_found_and_identical_wordings_remove_it(identical, monkeypatch):
    """An image's features give each label four times in five, so the register is the better cue."""
    shape = Shape(layers=2, width=32, heads=2, key_value_heads=1, mlp=64)
    rng, signs = random.Random(0), list(product((False, True), repeat=2))
    images = {shown: torch.tensor([shown] * 2).float() for shown in signs}
    features = {Path(str(i)): images[signs[i % 4]] for i in range(1000)}
    cases = [
        Case(path, finding, bool(image[0, k]) == (rng.random() < 0.8), path.name)
        for path, image in features.items()
        for k, finding in enumerate(probe_oracle.FINDINGS)
    ]
    prompts = [
        prompt
        for shown, image in images.items()
        for finding, present in zip(probe_oracle.FINDINGS, shown, strict=True)
        for prompt in ask(finding, present, cluster=f"{shown} {finding}", image=image)
    ]
    if identical:
        monkeypatch.setattr(regimes, "select_wordings", lambda *_: [CANONICAL])
    runs = {}
    for regime in regimes.REGIMES:
        model, processor, _ = probe_oracle.random_probe(shape, grid=1, width=2, images=50)
        batches = regimes.generate_batches(cases, features, regime, seed=0, size=32, views=1)
        train_probe(model, processor, batches, [prompts[:1]], Schedule(120, 5e-3, checkpoint_count=1))
        runs[regime] = [Clusters.of(sl.Subject(model, processor).score(prompts))]
    seeds = Seeds(runs)
    assert is_ascending(seeds.values("spread_ratio").values()) != identical
    assert is_ascending(seeds.values("flips").values()) != identical
    assert runs["augmented"][0].select_wordings([0, 0]).accuracy.value == 1  # in the canonical wording


@pytest.mark.thorough
@pytest.mark.skipif(not NIH.is_dir(), reason="the NIH ChestX-ray14 sample is absent")
def test_the_real_nih_table_splits_by_patient():
    cases = read_xrays(NIH)
    assert len({case.finding for case in cases}) == 14
    check_split(*split_cases(cases, SMALL.max_questions, SMALL.max_clusters))
