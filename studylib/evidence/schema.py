"""The type tags of stored classes, and the migration of older formats.

A tag is a class name, so a class can move freely. Every dataclass in `studylib.evidence` has one. A field that
a file lacks takes its default, so a new field with a default needs no migration.
"""

import importlib
import pkgutil
from dataclasses import is_dataclass
from functools import cache
from typing import Any

import studylib.evidence

FORMAT_VERSION = 2

# The stored classes outside `studylib.evidence`, with the module that defines each.
TAG_MODULES = {
    "Encoder": "studylib.probe.encoder",
    "Fit": "studylib.edits.health",
    "Health": "studylib.edits.health",
    "Marked": "studylib.engine.token_highlight",
    "Prompt": "studylib.prompts.prompt",
    "Schedule": "studylib.probe.training",
    "Shape": "studylib.probe.model",
    "Span": "studylib.models.positions",
    "Split": "studylib.methods.ladder",
}


def migrate_format_1(node: Any) -> Any:
    """Convert an encoded value of format 1, whose tags are import paths, to the current format."""
    if isinstance(node, list):
        return [migrate_format_1(item) for item in node]
    if not isinstance(node, dict):
        return node
    node = {key: migrate_format_1(item) for key, item in node.items()}
    if node.get("$type", "").startswith("studylib."):
        node["$type"] = node["$type"].rpartition(":")[2]
    return node


def get_type_tag(cls: type) -> str:
    """The class name of a stored studylib class, and "module:qualname" for any other class."""
    is_stable = (
        cls.__module__.startswith("studylib.evidence.") or TAG_MODULES.get(cls.__name__) == cls.__module__
    )
    return cls.__name__ if is_stable else f"{cls.__module__}:{cls.__qualname__}"


def is_library_tag(tag: str) -> bool:
    return ":" not in tag or tag.startswith("studylib.")


@cache
def find_evidence_types() -> dict[str, type]:
    types: dict[str, type] = {}
    for module in pkgutil.iter_modules(studylib.evidence.__path__, "studylib.evidence."):
        for cls in vars(importlib.import_module(module.name)).values():
            is_defined_here = isinstance(cls, type) and is_dataclass(cls) and cls.__module__ == module.name
            if is_defined_here and (
                types.setdefault(cls.__name__, cls) is not cls or cls.__name__ in TAG_MODULES
            ):
                raise TypeError(f"Two stored classes have the type tag {cls.__name__!r}; rename one.")
    return types


def resolve_type_tag(tag: str) -> type:
    if ":" in tag or tag in TAG_MODULES:
        cls = pkgutil.resolve_name(tag if ":" in tag else f"{TAG_MODULES[tag]}:{tag}")
    else:
        cls = find_evidence_types().get(tag)
    if not isinstance(cls, type) or not is_dataclass(cls) or get_type_tag(cls) != tag:
        raise TypeError(f"{tag} is not a result class")
    return cls
