"""The probe study's experiment: its cache, its preflight and its transplant arms."""

from dataclasses import replace
from functools import partial
from itertools import combinations
from types import SimpleNamespace

import pytest
import torch

import studylib as sl
from fixtures.paraphrase import study
from fixtures.paraphrase.experiment import Experiment, list_images
from fixtures.paraphrase.plugin import create_experiment
from fixtures.paraphrase.stand_ins import create_stand_in
from fixtures.paraphrase.tiers import CPU, GPU, PILOT_SEEDS, SMALL
from fixtures.paraphrase.xrays import read_xrays
from studylib.evidence.clusters import Cluster, Clusters
from studylib.probe.training import train_probe
from studylib.prompts.wordings import ask
from tests.sanity.test_paraphrase_materials import write_images


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STUDYLIB_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def directory(tmp_path):
    return write_images(tmp_path)


@pytest.mark.cpu
def test_the_users_labels_get_no_noise(directory):
    assert SMALL.label_noise
    assert set().union(*Experiment(SMALL, directory).splits) <= set(read_xrays(directory))


@pytest.mark.cpu
def test_seed_sets_are_disjoint_from_each_other_and_from_the_pilot():
    sets = [set(PILOT_SEEDS), *(set(SMALL.select_seed_set(index).seeds) for index in range(3))]
    assert not any(a & b for a, b in combinations(sets, 2))


@pytest.mark.cpu
def test_accuracy_without_the_image_is_exactly_chance(directory):
    experiment = Experiment(create_stand_in(CPU, directory), directory)
    model = experiment.create_untrained_probe(seed=0)
    prompts = [replace(prompt, image=model.feature_mean) for prompt in experiment.prompts]
    records = sl.Subject(model, experiment.processor).score(prompts).records
    assert sum(record.choice == record.answer for record in records) == len(records) / 2


@pytest.mark.cpu
def test_the_disk_estimate_matches_the_cache_and_omits_what_is_cached(directory):
    experiment = Experiment(create_stand_in(CPU, directory), directory)
    estimate = experiment.estimate_cache_bytes()
    for regime, seed in experiment.tier.list_probes():
        experiment.load_subject(regime, seed)
    written = sum(path.stat().st_size for path in (directory / "cache").rglob("*") if path.is_file())
    assert estimate == pytest.approx(written, rel=0.2)
    assert experiment.estimate_cache_bytes() == 0


@pytest.mark.thorough
def test_the_gpu_preflight_counts_the_features_and_probes_before_any_encoding(directory, monkeypatch):
    requests = []
    monkeypatch.setattr("fixtures.paraphrase.plugin.require_gpu", lambda _, **needs: requests.append(needs))
    experiment = create_experiment("gpu", 0, directory, directory)
    feature_bytes = len(list_images(*experiment.splits)) * 257 * 1152 * 2
    assert Experiment(replace(GPU, seeds=()), directory).estimate_cache_bytes() == feature_bytes
    assert requests[-1]["cache_gb"] * 1e9 - feature_bytes == pytest.approx(32 * 14e6 * 4, rel=0.05)


@pytest.mark.cpu
def test_every_unreadable_image_is_named_before_any_encoder_loads(directory):
    (directory / "7.png").write_bytes((directory / "7.png").read_bytes()[:45])
    (directory / "8.png").write_text("not an image")
    with pytest.raises(ValueError, match=r"(?s)2 of 40.*7\.png.*8\.png"):
        Experiment(replace(SMALL, encoder=replace(SMALL.encoder, name="absent")), directory).load_subject(
            "canonical", 0
        )


@pytest.mark.cpu
def test_each_transplant_arm_gets_its_own_clusters(monkeypatch):
    """Two clusters of each of six images, of which the first four images flip."""
    images = torch.arange(6.0).split(1)
    prompts = [p for i in range(12) for p in ask("mass", True, cluster=str(i), image=images[i // 2])[:2]]
    choices = [("yes", "no" if i < 8 else "yes") for i in range(12)]
    clusters = Clusters(
        tuple(Cluster(str(i), "yes", (2 * i, 2 * i + 1), choices[i], (1, 1)) for i in range(12))
    )
    tier = replace(SMALL, min_pairs=4)
    experiment = SimpleNamespace(tier=tier, prompts=prompts, load_subject=lambda *_: None)

    def get_images(_, pairs):
        return {int(target.image) for _, target in pairs}

    monkeypatch.setattr(study, "fit_directions", get_images)
    monkeypatch.setattr(study, "transplant", lambda _, pairs, directions: (get_images(_, pairs), directions))
    run_arm = partial(study.run_transplant, experiment, "augmented", 0, scored=clusters)
    assert run_arm("own") == ({0, 1, 2, 3}, None)
    assert run_arm("stable") == ({4, 5}, None)
    scored, fitted = run_arm("fitted")
    assert (len(scored), scored ^ fitted) == (2, {0, 1, 2, 3})
    experiment.tier = replace(tier, min_pairs=5)
    assert run_arm("fitted") is None


@pytest.mark.thorough
def test_an_interrupted_run_repeats_no_finished_probe(directory, monkeypatch):
    tier, trained = create_stand_in(CPU, directory), []

    def train_and_interrupt(*arguments):
        trained.append(train_probe(*arguments))
        if len(trained) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr("fixtures.paraphrase.experiment.train_probe", train_and_interrupt)
    Experiment(tier, directory).load_subject("canonical", 0)
    with pytest.raises(KeyboardInterrupt):
        Experiment(tier, directory).load_subject("canonical", 1)
    for seed in (0, 1, 0, 1):
        Experiment(tier, directory).load_subject("canonical", seed)
    assert len(trained) == 3
    assert trained[0] != trained[1] == trained[2]
