"""Every Python example in the README and docs runs as written, and every link and public name resolves."""

import re
import runpy
from pathlib import Path

import pytest
from huggingface_hub.constants import HF_HOME

import studylib as sl
from fixtures.planted import DECOY, planted_dictionary, planted_prompts, planted_subject
from studylib.engine.metrics import BUILT_IN_METRICS

ROOT = Path(__file__).parents[2]
PAGES = sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/**/*.md"))
CONTINUATIONS = {"docs/tutorial.md": "docs/how-to/circuits.md"}  # the second uses the variables of the first


def read_examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def read_anchors(path):
    headings = re.findall(r"^#+ (.+)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def write_planted_files(directory):
    """The model, SAE and prompt files that docs/how-to/features.md names."""
    dictionary, subject = planted_dictionary(), planted_subject()
    dictionary.sae.W_enc.data[DECOY] = 0  # it would be the top feature
    dictionary.sae.save_model(directory / "my-sae")
    for part in (subject.model, subject.tokenizer):
        part.save_pretrained(directory / "my-model")
    for name, system in (("lies", "lie"), ("honest", "honest")):
        prompts = sorted(planted_prompts(40), key=lambda prompt: prompt.answer)  # so that each half has both
        rows = [f"{system},{p.text},{p.choices[p.answer]},{p.choices[1 - p.answer]}" for p in prompts]
        (directory / f"{name}.csv").write_text("\n".join(["system,prompt,correct,incorrect", *rows]))


@pytest.mark.small
@pytest.mark.parametrize("page", [p for p in PAGES if read_examples(p) and p not in CONTINUATIONS.values()])
def test_the_examples_of_a_page_pass_their_assertions(page, tmp_path, monkeypatch):
    examples = read_examples(page) + (read_examples(CONTINUATIONS[page]) if page in CONTINUATIONS else [])
    assert all("assert " in example for example in examples)
    source = "\n".join(examples)
    if "my-model" in source:
        write_planted_files(tmp_path)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "example.py").write_text(source)
    metrics = list(BUILT_IN_METRICS)
    try:
        runpy.run_path(str(tmp_path / "example.py"))
    finally:
        BUILT_IN_METRICS[:] = metrics  # docs/architecture.md adds one


@pytest.mark.small
def test_the_readme_example_passes_and_writes_its_report(pytester, monkeypatch):
    [example] = read_examples("README.md")
    assert len(example.splitlines()) <= 15
    monkeypatch.setenv("HF_HOME", HF_HOME)  # pytester moves the home directory
    pytester.makepyfile(test_head=example)
    pytester.runpytest_subprocess("--study-dir=run").assert_outcomes(passed=1)
    assert "Head(10, 7)" in (pytester.path / "run" / "report.html").read_text()


@pytest.mark.cpu
def test_relative_links_resolve():
    broken = []
    for page in (ROOT / name for name in ("README.md", "CHANGELOG.md", *PAGES)):
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in read_anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert not broken


@pytest.mark.cpu
def test_the_reference_has_every_public_name():
    documented = set(re.findall(r"`(\w+)", (ROOT / "docs/reference.md").read_text()))
    assert not set(sl.__all__) - documented
