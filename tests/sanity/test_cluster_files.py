"""Cluster tables give true paraphrases only, and say what was left out."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest

from studylib.prompts.clusters import RowsLeftOut, read_clusters
from studylib.prompts.formats import TableError

pytestmark = pytest.mark.cpu

VQA_RAD = Path(__file__).parents[3] / "shared" / "data" / "vqa-rad" / "chest.json"
TABLE = "cluster,question,answer,image\n01,Fluid?,Yes,a.png\n01,Effusion?,yes,a.png\n1,Fluid?,0,b.png\n"


@pytest.fixture
def table(tmp_path):
    folder = tmp_path / "study"
    folder.mkdir()
    for name in ("a.png", "b.png"):
        (folder / name).touch()
    (folder / "c.csv").write_text(TABLE)
    return folder / "c.csv"


def test_a_plain_table(table):
    prompts = read_clusters(table, choices=("Ja", "Nein"), template="{question} Kurz.")
    assert [(p.cluster, p.text, p.choices[p.answer], p.image) for p in prompts] == [
        ("01", "Fluid? Kurz.", "Ja", table.with_name("a.png")),
        ("01", "Effusion? Kurz.", "Ja", table.with_name("a.png")),
        ("1", "Fluid? Kurz.", "Nein", table.with_name("b.png")),
    ]


def test_ids_tell_images_apart_and_do_not_depend_on_the_folder(table, tmp_path):
    moved = read_clusters(table, images=shutil.copytree(table.parent, tmp_path / "moved"))
    assert moved[0].image == tmp_path / "moved" / "a.png"
    assert [p.id for p in moved] == [p.id for p in read_clusters(table)]
    assert not moved[2].id.startswith(moved[0].id)


def test_leaving_out_the_images_must_be_asked_for(table):
    table.write_text(TABLE.replace("image", "xray"))
    with pytest.raises(TableError, match="no column 'image'"):
        read_clusters(table)
    assert [p.image for p in read_clusters(table, columns={"image": None})] == [None] * 3
    assert read_clusters(table, columns={"image": "xray"})[2].image.name == "b.png"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("2,Mass?,no,gone.png", r"'image': there is no image .*gone\.png"),
        ("2,Mass?,maybe,a.png", "'answer': should be yes or no"),
        (",Mass?,no,a.png", "'cluster': is empty"),
        ("01,Clear?,no,a.png", "'answer': differs from row 2"),
        ("01,Liquid?,yes,b.png", "'image': differs from row 2"),
    ],
)
def test_a_bad_row_is_named(table, row, message):
    table.write_text(TABLE + row)
    with pytest.raises(TableError, match=rf"c\.csv, row 5, column {message}"):
        read_clusters(table)


def test_vqa_rad_keeps_strict_agreement_and_counts_the_rest(table):
    groups = {
        "kept": ("Strict agreement", "Yes", "yes "),
        "inverse": ("inversion", "yes", "no"),
        "open": ("strict agreement", "left", 2),
        "opposed": ("strict agreement", "yes", "no"),
        "alone": ("strict agreement", "no"),
        "unlinked": ("NULL", "no"),
    }
    rows = [
        {"qid_linked_id": name, "question_relation": relation, "question": f"{name} {i}?", "answer": answer}
        for name, (relation, *answers) in groups.items()
        for i, answer in enumerate(answers)
    ]
    path = table.with_name("rad.json")
    path.write_text(json.dumps([row | {"image_name": "a.png"} for row in rows]))
    with pytest.warns(RowsLeftOut) as caught:
        prompts = read_clusters(path)
    assert [(p.text, p.answer) for p in prompts] == [("kept 0?", 0), ("kept 1?", 0)]
    assert str(caught[0].message).endswith(
        "left out 8 of 10 rows: 2 related as 'inversion', 2 not answered yes or no, 2 with no paraphrase, "
        "2 in a group with opposite answers."
    )


@pytest.mark.skipif(not VQA_RAD.exists(), reason="VQA-RAD is not in ../shared/data/vqa-rad")
def test_vqa_rad_as_published():
    with pytest.warns(RowsLeftOut, match="left out 534 of 794"):
        prompts = read_clusters(VQA_RAD)
    assert Counter(Counter(p.cluster for p in prompts).values()) == {2: 130}
    assert Counter(p.choices[p.answer] for p in prompts) == {"Yes": 88, "No": 172}
