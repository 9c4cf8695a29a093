"""Access, disk and memory are checked from a repository's listing, with no download."""

import json
import shutil
from types import SimpleNamespace

import huggingface_hub.constants
import pytest
import torch
from safetensors.torch import save_file

import studylib as sl
from fixtures.hub import local_hub, repository
from studylib.plugin.tiers import find_shortfalls

pytestmark = pytest.mark.cpu
FILES = {"a.safetensors": 10e9, "b.safetensors": 8e9, "old/c.safetensors": 99e9, "layer_20/params.npz": 1e9}


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    """Every repository holds FILES, of which b is cached, and the disk has 10.5 GB free."""

    def auth_check(repo):
        if repo == "org/gated":
            raise PermissionError("403 Forbidden")

    listing = SimpleNamespace(siblings=[SimpleNamespace(rfilename=n, size=size) for n, size in FILES.items()])
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub, "auth_check", auth_check)
    monkeypatch.setattr(huggingface_hub, "model_info", lambda repo, files_metadata: listing)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda _, n: n if n[0] == "b" else None)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10.5e9))


def test_enough_of_everything():
    assert find_shortfalls({"org/model": "*.safetensors"}, memory=24e9) == []


def test_every_shortfall_is_named_at_once():
    patterns = {"org/gated": "*", "org/model": "*.safetensors", "org/scope": "layer_20/*"}
    access, disk, memory = find_shortfalls(patterns, memory=16e9)
    assert "org/gated (PermissionError: 403 Forbidden)" in access
    assert "need 11.0 GB and 10.5 GB is free" in disk
    assert "needs 21.6 GB of GPU memory and 16.0 GB" in memory


def test_a_local_directory_needs_only_memory(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(bytes(100))
    assert find_shortfalls({str(tmp_path): "*.safetensors"}, memory=120) == []
    assert len(find_shortfalls({str(tmp_path): "*.safetensors"}, memory=119)) == 1
    assert "needs 40.0 GB" in find_shortfalls({}, memory=24e9, memory_gb=40)[0]


def test_the_cache_and_the_downloads_share_a_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("STUDYLIB_CACHE", str(tmp_path / "features"))
    assert find_shortfalls({}, memory=24e9, cache_gb=1) == []
    assert find_shortfalls({"org/model": "*.safetensors"}, memory=24e9, cache_gb=1) == [
        "The files in HF_HOME and STUDYLIB_CACHE need 11.0 GB and 10.5 GB is free."
    ]


def test_a_pattern_that_matches_nothing_is_a_shortfall():
    assert "no file matches 'layer_21/*'" in find_shortfalls({"org/scope": "layer_21/*"}, memory=24e9)[0]


def test_an_incomplete_offline_cache_is_a_shortfall(tmp_path):
    directory, patterns = repository(tmp_path, "org/model"), {"org/model": "*.safetensors"}
    shards = {"first": "a.safetensors", "second": "b.safetensors"}
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    with local_hub(tmp_path):
        for name in shards.values():
            assert "No access to org/model" in find_shortfalls(patterns, memory=24e9)[0]
            (directory / name).write_bytes(bytes(100))
        assert find_shortfalls(patterns, memory=24e9) == []


def test_gemma_scope_2_loads_offline_from_a_full_cache(tmp_path):
    sae_id = "layer_17_width_65k_l0_medium"
    directory = repository(tmp_path, "google/gemma-scope-2-4b-it") / "resid_post" / sae_id
    directory.mkdir(parents=True)
    shapes = {"w_enc": (4, 8), "w_dec": (8, 4), "b_enc": (8,), "threshold": (8,), "b_dec": (4,)}
    save_file({name: torch.ones(shape) for name, shape in shapes.items()}, directory / "params.safetensors")
    config = {"architecture": "jump_relu", "model_name": "tiny", "hf_hook_point_in": "model.layers.17.output"}
    (directory / "config.json").write_text(json.dumps(config))
    with local_hub(tmp_path):
        dictionary = sl.Dictionary.load("gemma-scope-2-4b-it-res", sae_id)
    assert (dictionary.layer, dictionary.width, dictionary.size) == (17, 4, 8)
