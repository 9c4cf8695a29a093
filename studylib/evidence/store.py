"""Results as versioned JSON with one line a prompt. docs/reference.md describes the format."""

import hashlib
import json
import os
import uuid
from dataclasses import MISSING, asdict, fields, is_dataclass
from numbers import Number
from pathlib import Path
from typing import Any

from studylib.evidence.schema import (
    FORMAT_VERSION,
    get_type_tag,
    is_library_tag,
    migrate_format_1,
    resolve_type_tag,
)


class UnreadableResult(ValueError):
    """The file is damaged, or is not a result that this version of studylib can read."""


def write_text(path: Path, text: str) -> None:
    """After a kill or a full disk, `path` holds its old content or the new, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        # Half a surrogate pair, which UTF-8 cannot hold, is written as its JSON escape.
        with temporary.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def plain(value: Any) -> Any:
    """As JSON would give it back, with dataclasses as dicts and arrays as lists."""
    return json.loads(json.dumps(value, default=lambda v: v.tolist() if hasattr(v, "tolist") else asdict(v)))


def encode(value: Any, location: str = "result") -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, tuple | list):
        items = [encode(item, f"{location}[{i}]") for i, item in enumerate(value)]
        return items if isinstance(value, tuple) else {"$list": items}
    if isinstance(value, dict):
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: encode(item, f"{location}[{key!r}]") for key, item in value.items()}
        return {"$dict": encode(tuple(value.items()), location)}
    cls = type(value)
    if is_dataclass(cls) and "<locals>" not in cls.__qualname__:
        node = {f.name: encode(getattr(value, f.name), f"{location}.{f.name}") for f in fields(value)}
        for method in ("summary", "curves"):
            if callable(getattr(value, method, None)):
                node[f"${method}"] = plain(getattr(value, method)())
        return node | {"$type": get_type_tag(cls)}
    if cls.__module__ == "numpy" and (isinstance(value, Number) or cls.__name__ == "bool"):
        return plain(value)
    raise TypeError(
        f"Cannot store {location}, a {cls.__qualname__}. A result is made of module-level dataclasses, tuples, "
        "lists, dicts, numbers, strings and None; call .tolist() on an array."
    )


def decode(node: Any, *, trusted: bool = False) -> Any:
    """Rebuilds studylib's own classes without calling them. Others become dicts, unless `trusted`."""
    if isinstance(node, list):
        return tuple(decode(item, trusted=trusted) for item in node)
    if not isinstance(node, dict):
        return node
    for key, container in (("$list", list), ("$dict", dict)):
        if key in node:
            return container(decode(node[key], trusted=trusted))
    values = {key: decode(item, trusted=trusted) for key, item in node.items() if not key.startswith("$")}
    tag = node.get("$type")
    if not tag or not (trusted or is_library_tag(tag)):
        return values
    cls = resolve_type_tag(tag)
    for field in fields(cls):
        if field.name not in values and field.default is not MISSING:
            values[field.name] = field.default
        elif field.name not in values and field.default_factory is not MISSING:
            values[field.name] = field.default_factory()
    if mismatched := {f.name for f in fields(cls)} ^ values.keys():
        raise TypeError(f"{tag} differs in the fields {sorted(mismatched)}")
    result: Any = object.__new__(cls)
    for key, value in values.items():
        object.__setattr__(result, key, value)
    return result


def is_flat(node: Any) -> bool:
    if isinstance(node, dict):
        return all(map(is_flat, node.values()))
    return not isinstance(node, list) or not any(isinstance(item, dict | list) for item in node)


def format_json(node: Any, indent: str = "") -> str:
    """JSON in which each row of a table, and so each prompt, has a line of its own."""
    if is_flat(node):
        return json.dumps(node, ensure_ascii=False)
    inner = indent + " "
    if isinstance(node, list):
        return "[\n" + ",\n".join(inner + format_json(item, inner) for item in node) + f"\n{indent}]"
    lines = (f"{inner}{format_json(key)}: {format_json(item, inner)}" for key, item in node.items())
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def digest(node: Any) -> str:
    return hashlib.sha256(json.dumps(node).encode()).hexdigest()


def save(result: Any, path: str | Path) -> None:
    """Writes a result, with the numbers of each `.summary()` and `.curves()` in it."""
    write(encode(result), path)


def write(node: Any, path: str | Path) -> None:
    """Writes an encoded result; the inverse of `read`."""
    write_text(
        Path(path), format_json({"studylib": FORMAT_VERSION, "sha256": digest(node), "result": node}) + "\n"
    )


def read(path: str | Path) -> Any:
    """A stored result in the current format, tags included."""
    try:
        document = json.loads(Path(path).read_bytes())
        is_newer = document["studylib"] > FORMAT_VERSION
        if not is_newer and document["sha256"] != digest(document["result"]):
            raise ValueError("its content does not match its checksum")
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise UnreadableResult(f"{path} is damaged, or is not a studylib result: {error}.") from error
    if is_newer:
        raise UnreadableResult(
            f"{path} has format {document['studylib']}, and this studylib reads {FORMAT_VERSION}. Upgrade studylib."
        )
    return migrate_format_1(document["result"]) if document["studylib"] == 1 else document["result"]


def load(path: str | Path, *, trusted: bool = False) -> Any:
    """The result that `save` wrote. Only a `trusted` file may import classes from outside studylib."""
    node = read(path)
    try:
        return decode(node, trusted=trusted)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise UnreadableResult(f"{path} does not fit the installed result classes: {error}.") from error
