"""The inputs of a `study.keep` computation: the variables that it reads, and the process state that it names."""

import hashlib
import os
import random
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np

from studylib.fingerprint import Fingerprinter, compute_fingerprint, get_function_inputs

type Fingerprints = dict[str, str | None]  # by input name; None if the input is opaque


class Inputs:
    """The fingerprints of `compute` before it runs. A `declared` value other than None replaces them all."""

    def __init__(self, compute: Callable[[], object], declared: object = None) -> None:
        variables = (
            get_function_inputs(compute) if isinstance(compute, FunctionType) else {"compute": compute}
        )
        variables = variables if declared is None else {"inputs": declared}
        fingerprinter = Fingerprinter()
        self.fingerprints = {
            name: fingerprinter.compute_fingerprint(value) for name, value in variables.items()
        }
        self._strings = fingerprinter.strings if declared is None else set()
        self._named_state = hash_named_state(self._strings)
        self._random_state = hash_random_state() if declared is None else {}
        self.fingerprints |= self._named_state | self._random_state
        if declared is None and (torch := sys.modules.get("torch")):
            self.fingerprints["torch's dtypes and global hooks"] = compute_fingerprint(
                get_torch_settings(torch)
            )

    def find_non_inputs(self) -> list[str]:
        """After `compute` ran, return the files that it wrote and the random generators that it did not use."""
        before, after, random_state = self._named_state, hash_named_state(self._strings), hash_random_state()
        written = [name for name in before | after if before.get(name) != after.get(name)]
        return written + [
            name for name, state in random_state.items() if self._random_state.get(name, state) == state
        ]

    def find_differences(self, fingerprints: Fingerprints, non_inputs: list[str]) -> list[str]:
        """Return the names of the inputs that cannot be proved equal to those in `fingerprints`."""
        return [
            name
            for name in self.fingerprints | fingerprints
            if name not in non_inputs
            and (not fingerprints.get(name) or fingerprints[name] != self.fingerprints.get(name))
        ]


def get_torch_settings(torch: Any) -> object:
    module = torch.nn.modules.module
    autocast = [
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")
    ]
    hooks = [*module._global_forward_pre_hooks.values(), *module._global_forward_hooks.values()]
    return torch.get_default_dtype(), autocast, hooks


def hash_named_state(strings: set[str]) -> Fingerprints:
    """Hash each environment variable, file and directory that `strings` name, also below a named directory."""
    fingerprints: Fingerprints = {}
    pending, names = list(strings), {name for string in strings for name in string.split("/")}
    for string in pending:
        with suppress(OSError, ValueError):  # not a valid name
            if string in os.environ:
                fingerprints[f"${string}"] = compute_fingerprint(os.environ[string])
            if (path := Path(string)).is_file():
                with path.open("rb") as file:
                    fingerprints[f"file {string}"] = hashlib.file_digest(file, "sha256").hexdigest()
            elif path.name and path.is_dir():
                entries = sorted(path.glob("[!.]*"))
                pending += [str(e) for e in entries if e.name in names and e.is_dir() and not e.is_symlink()]
                stats = [(file.name, file.stat()) for file in entries if file.is_file()]
                listing = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats]
                fingerprints[f"directory {string}"] = compute_fingerprint(listing)
    return fingerprints


def hash_random_state() -> Fingerprints:
    torch = sys.modules.get("torch")
    cuda_state = torch.cuda.get_rng_state_all() if torch and torch.cuda.is_initialized() else None
    states = {
        "random": repr(random.getstate()),
        "numpy.random": np.random.get_state(),
        "torch.random": torch and torch.get_rng_state(),
        "torch.cuda.random": cuda_state,
    }
    return {f"the state of {name}": compute_fingerprint(state) for name, state in states.items()}
