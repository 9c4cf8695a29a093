"""Moves a finished run into --study-dir. Runs are never mixed, and no file is deleted or overwritten."""

import json
import platform
import shutil
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import pytest
from filelock import FileLock

from studylib.evidence.schema import FORMAT_VERSION
from studylib.plugin.claims import Row
from studylib.plugin.paths import redact_paths
from studylib.plugin.study import GENERATED_FILES, SCRATCH, Study
from studylib.report.recompute.main import hash_file

PACKAGES = ("studylib", "torch", "transformers", "sae-lens", "open_clip_torch", "numpy", "scipy", "pytest")


def check_configuration(config: pytest.Config, directory: Path) -> None:
    """Before it loads plugins, pytest parses an existing directory after `--study-dir ` as a test path."""
    cwd = config.invocation_params.dir
    files = (
        p / name for p in (cwd, *cwd.parents) for name in ("pytest.ini", "pytest.toml", "pyproject.toml")
    )
    is_misparsed = (
        "--study-dir" in config.invocation_params.args and directory.exists() and not config.inipath
    )
    if is_misparsed and (missed := next(filter(Path.exists, files), None)):
        raise pytest.UsageError(
            f"pytest has missed {missed}. Write --study-dir={directory}, with the = sign."
        )


def list_previous_files(directory: Path) -> list[str]:
    """List the files of the run in `directory`. Raise if it has other files under the generated names."""
    if not any((directory / name).exists() for name in GENERATED_FILES):
        return []
    with suppress(OSError, ValueError, LookupError, TypeError):
        index = json.loads((directory / "study.json").read_bytes())
        if index["studylib"] <= FORMAT_VERSION and isinstance(index["files"], list):
            return [name for name in index["files"] if not Path(name).anchor and ".." not in Path(name).parts]
    raise pytest.UsageError(
        f"--study-dir {directory} holds a study.json, report.html or recompute.py that is not from a finished "
        "run of this version of studylib. Choose another directory."
    )


def get_provenance(config: pytest.Config) -> dict[str, str]:
    facts = {"command": " ".join(["pytest", *redact_paths(list(map(str, config.invocation_params.args)))])}
    if git := shutil.which("git"):
        describe = [git, "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        commit = subprocess.run(describe, cwd=config.rootpath, capture_output=True, text=True).stdout.strip()
        facts["commit"] = commit or "none"
    facts |= {"system": f"{platform.system()} {platform.machine()}", "python": platform.python_version()}
    return facts | {name: found.version for name in PACKAGES for found in metadata.distributions(name=name)}


def list_files(directory: Path) -> list[str]:
    paths = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    return sorted(path.as_posix() for path in paths if not any(part.startswith(".") for part in path.parts))


def move_files(names: list[str], source: Path, target: Path) -> None:
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).rename(target / name)
        with suppress(OSError):  # up to the first directory that is not empty
            for parent in Path(name).parents[:-1]:
                (source / parent).rmdir()


def publish_run(study: Study, directory: Path, rows: list[Row], **facts: Any) -> Path | None:
    """Write the report and move the run into `directory`. Return the backup of the files that it replaced."""
    from studylib.report.page import write_report

    locations = study.store_attached()
    study.preserve_test_files()
    facts["claims"] = [
        redact_paths(row) | {"results": [locations[digest] for digest in row["results"].split()]}
        for row in rows
    ]
    files = facts["files"] = sorted({*list_files(study.dir), *GENERATED_FILES})
    study.write_index(**facts)
    write_report(study.dir)
    study.write_index(
        **facts, checksums={name: hash_file(study.dir / name) for name in files if name != "study.json"}
    )
    backup = directory / "earlier" / f"before-{facts['run']}"
    with FileLock(directory / ".studylib.lock"):
        # The old study.json leaves last and the new one arrives first, so that after a kill at any point
        # the study.json in `directory`, if any, lists every file that a run has put there.
        names = sorted(
            {*list_previous_files(directory), *files}, key=lambda name: (name == "study.json", name)
        )
        replaced = [name for name in names if (directory / name).is_file()]
        move_files(replaced, directory, backup)
        move_files(sorted(files, key=lambda name: name != "study.json"), study.dir, directory)
    shutil.rmtree(study.dir / SCRATCH)
    with suppress(OSError):  # a test wrote a hidden file
        study.dir.rmdir()
    return backup if replaced else None
