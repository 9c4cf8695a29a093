"""Content hashes of data, models and code. They decide whether a stored result belongs to the current inputs."""

import copyreg
import gc
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cache, partial
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
from xxhash import xxh3_128_hexdigest

SCALAR_TYPES = frozenset({type(None), type(...), bool, int, float, complex, str})
PACKAGE_DIRECTORY = Path(__file__).parent
LIBRARY_PREFIXES = tuple(
    f"{directory}{os.sep}"
    for directory in (
        PACKAGE_DIRECTORY,
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
    )
)


def compute_fingerprint(value: object) -> str | None:
    """Hash `value` by content, equally in every process. Return None if any part is opaque.

    An object with a method `get_fingerprint_inputs()` is hashed by what that returns, and any other by the
    state that `pickle` would save. A module includes its hooks and attributes, and a function its code,
    defaults and closure, plus its globals unless it belongs to a library. Generators, locks, open files
    and offloaded or quantised tensors are opaque.
    """
    return Fingerprinter().compute_fingerprint(value)


@cache
def compute_source_fingerprint() -> str:
    """Hash studylib's own source files."""
    return xxh3_128_hexdigest(b"".join(path.read_bytes() for path in sorted(PACKAGE_DIRECTORY.rglob("*.py"))))


class Fingerprinter:
    """Hashes each object once. `strings` collects every string and path that was hashed."""

    def __init__(self) -> None:
        self.strings: set[str] = set()
        self._digests: dict[int, tuple[object, str]] = {}  # holds the object, so that its id is not reused

    def compute_fingerprint(self, value: object) -> str | None:
        try:
            return self._hash(value)
        except Exception:  # an object's own __reduce_ex__ may raise anything
            self._digests.clear()
            return None

    def _hash(self, value: Any, depth: int = 0) -> str:
        if type(value) is str:
            self.strings.add(value)
        if type(value) in SCALAR_TYPES and depth:
            return repr(value)
        if type(value) in (bytes, memoryview):
            return xxh3_128_hexdigest(value)
        if id(value) not in self._digests:
            self._digests[id(value)] = value, f"cycle to depth {depth}"
            # A tokenizer's vocabulary names no file, so it stays out of `strings`.
            hasher = Fingerprinter() if hasattr(type(value), "get_vocab") else self
            parts = [hasher._hash(part, depth + 1) for part in get_parts(value)]
            parts = sorted(parts) if isinstance(value, set | frozenset) else parts
            digest = xxh3_128_hexdigest(ascii([type(value).__qualname__, parts]).encode())
            self._digests[id(value)] = value, digest
        return self._digests[id(value)][1]


def get_parts(value: Any) -> Any:
    """Return the values that determine `value`, as an iterable. Raise if it is opaque."""
    cls, torch = type(value), sys.modules.get("torch")
    if cls in SCALAR_TYPES:
        return [value]
    if cls in (tuple, list, set, frozenset):
        return value
    if cls in (dict, MappingProxyType):
        return [part for item in value.items() if not is_process_specific(item[0]) for part in item]
    if hasattr(cls, "get_fingerprint_inputs"):
        return [cls, value.get_fingerprint_inputs()]
    if isinstance(value, os.PathLike):
        return [os.fspath(value)]
    if cls is np.ndarray:
        return [str(value.dtype), value.shape, value.tolist() if value.dtype.hasobject else value.tobytes()]
    if torch and isinstance(value, torch.Tensor):
        if value.is_meta or cls not in (torch.Tensor, torch.nn.Parameter):
            raise TypeError(f"The content of a {cls.__name__} on {value.device} cannot be read.")
        content = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
        return [str(value.dtype), tuple(value.shape), content.data]
    if torch and isinstance(value, torch.nn.Module):
        # Hooks are keyed by a process-wide counter, so only their order counts.
        state = {
            k: list(v.values()) if "_hooks" in k and isinstance(v, dict) else v
            for k, v in vars(value).items()
        }
        return [cls, sorted(state.items())]
    if is_dataclass(cls) and cls.__module__.startswith("studylib."):  # without its cached properties
        return [cls, *(getattr(value, field.name) for field in fields(value))]
    return get_code_parts(value) or get_pickled_parts(value)


def is_process_specific(key: object) -> bool:
    """transformers' GenerationConfig stores a salted hash of itself."""
    return isinstance(key, str) and key == "_original_object_hash"


def get_code_parts(value: Any) -> list[Any] | None:
    """Return the parts of a function, class or Python module, and None for any other value."""
    match value:
        case FunctionType():
            return [get_function_inputs(value)]
        case CodeType():
            return [
                value.co_code,
                value.co_consts,
                repr((value.co_names, value.co_varnames)),
                value.co_exceptiontable,
            ]
        case MethodType():
            return [value.__func__, value.__self__]
        case partial():
            return [value.func, value.args, value.keywords, vars(value)]
        case staticmethod() | classmethod():
            return [value.__func__]
        case property():
            return [value.fget, value.fset]
        case ModuleType():
            namespace = {} if is_library(value.__name__) else vars(value)
            return [
                value.__name__,
                {key: item for key, item in namespace.items() if not key.startswith("__")},
            ]
        case type():
            package = "studylib" if value.__module__.startswith("studylib.") else value.__module__
            return [f"{package}:{value.__qualname__}", *iterate_user_attributes(value)]
    if hasattr(type(value), "cache_info"):  # functools.cache: the function, and the results that it holds
        return [
            value.__wrapped__,
            *(d for d in gc.get_referents(value) if type(d) is dict and d is not vars(value)),
        ]
    return None


def get_pickled_parts(value: Any) -> list[Any]:
    reducer = copyreg.dispatch_table.get(type(value))  # for a compiled regular expression or a ufunc
    reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):  # a global, such as a built-in function
        return [getattr(value, "__module__", None), reduced]
    return [*reduced[:3], *(list(items or ()) for items in reduced[3:5])]


def get_function_inputs(function: FunctionType) -> dict[str, Any]:
    """Return the code of `function`, and the variables that it can read, by name."""
    code = function.__code__
    inputs = {"<code>": code, "<defaults>": (function.__defaults__, function.__kwdefaults__)}
    if is_user_function(function):
        inputs["<attributes>"] = vars(function)
        for name in iterate_names(code):
            if name in function.__globals__:
                inputs[name] = function.__globals__[name]
            elif name in sys.modules and not is_library(name):  # imported inside the function
                inputs[name] = sys.modules[name]
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable is not assigned yet
            inputs[f"{name} (closure)" if name in inputs else name] = cell.cell_contents
    return inputs


def iterate_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iterate_names(constant)


def iterate_user_attributes(cls: type) -> Iterator[tuple[str, Any]]:
    """Yield the attributes that user code defined on `cls` and its bases, or patched into a library's class.

    For a library's model class, they include the functions that user code patched into its Python module.
    """
    if hasattr(cls, "forward") and is_library(cls.__module__):
        yield from filter(lambda item: is_user_function(item[1]), vars(sys.modules[cls.__module__]).items())
    for base in cls.__mro__:
        is_user_class = not is_library(base.__module__)
        for name, attribute in vars(base).items():
            if isinstance(attribute, FunctionType):
                if (is_user_class or is_user_function(attribute)) and not name.startswith("__annotate"):
                    yield name, attribute
            elif is_user_class and not name.startswith(("__", "_abc_")):
                yield name, attribute


def is_user_function(value: object) -> bool:
    return type(value) is FunctionType and not is_library(value.__globals__.get("__name__"))


def is_library(module_name: str | None) -> bool:
    """Whether the module is built in, installed or studylib's. Such code is taken to be constant in a run."""
    path = getattr(sys.modules.get(module_name or ""), "__file__", None)
    if path is None:
        package = (module_name or "").partition(".")[0]
        return package in sys.stdlib_module_names or (package != (module_name or "") and is_library(package))
    return path.startswith(LIBRARY_PREFIXES)
