"""Under pytest-xdist, each worker gets one device and its share of the machine's cores."""

import os
import shutil
import subprocess
import sys
from collections import Counter
from typing import Any

import pytest


class WorkerSetup:
    """On the controller: sends each worker its index on its host, and the run directory."""

    def __init__(self, run_directory: str) -> None:
        self.run_directory = run_directory
        self.worker_counts: Counter[str] = Counter()
        self.next_indices: Counter[str] = Counter()

    @staticmethod
    def get_host(spec: Any) -> str:
        return spec.ssh or (spec.socket or "").rpartition(":")[0] or spec.via or ""

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self, specs: list[Any]) -> None:
        self.worker_counts.update(map(self.get_host, specs))

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        host = self.get_host(node.gateway.spec)
        node.workerinput["studylib"] = {
            "worker_index": self.next_indices[host],
            "worker_count": self.worker_counts[host],
            "run_directory": self.run_directory,
            "is_remote": bool(host),
        }
        self.next_indices[host] += 1


def list_devices() -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    if not (program := shutil.which("nvidia-smi")):
        return []
    listing = subprocess.run(
        [program, "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True, text=True
    )
    return listing.stdout.split() if listing.returncode == 0 else []


def assign_resources(worker_index: int, worker_count: int) -> None:
    """On a worker, before its first test. The user's OMP_NUM_THREADS takes precedence."""
    import psutil

    if devices := list_devices():
        os.environ["CUDA_VISIBLE_DEVICES"] = devices[worker_index % len(devices)]
    if "OMP_NUM_THREADS" not in os.environ:
        process = psutil.Process()
        core_count = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1
        thread_count = max(1, core_count // worker_count)
        os.environ["OMP_NUM_THREADS"] = str(thread_count)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(thread_count)
