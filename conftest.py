"""Loads each study's options and fixtures."""

from pathlib import Path

pytest_plugins = [
    "pytester",
    "fixtures.device",
    "fixtures.memory",
    *(
        f"fixtures.{path.parent.name}.plugin"
        for path in sorted(Path(__file__).parent.glob("fixtures/*/plugin.py"))
    ),
]
