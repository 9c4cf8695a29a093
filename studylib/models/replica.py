"""A private copy of a module tree that shares its weights.

Every pass patches a replica and never the user's model, so an interrupt leaves nothing to restore.
"""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial, update_wrapper
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedConfig

from studylib.evidence.gate import InvalidIntervention

LIBRARY_PREFIXES = ("transformers.", "accelerate.", "peft.", "torch.")
HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks")
MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))

type Hook = Callable[..., Any]
type HookWrapper = Callable[[Hook, nn.Module, str], Hook]


def replicate(
    root: nn.Module, convert: Callable[[Tensor], Tensor], wrap_hook: HookWrapper | None = None
) -> Any:
    """Copy `root` in evaluation mode and uncompiled, with `convert` applied to each parameter and buffer.

    A user's hook is replaced by `wrap_hook(hook, module, module_name)`, or dropped if that is None.
    """
    copies: dict[int, Any] = {}

    def copy_object(source: Any) -> Any:
        copies[id(source)] = target = object.__new__(type(source))
        vars(target).update(vars(source))
        return target

    def copy_module(module: Any, name: str) -> nn.Module:
        module = module._modules.get("_orig_mod", module)
        if id(module) in copies:
            return copies[id(module)]
        state = vars(copy_object(module))
        state |= {"training": False, "_compiled_call_impl": None}
        for table in ("_parameters", "_buffers"):
            state[table] = {k: None if t is None else convert(t) for k, t in state[table].items()}
        for table in HOOK_TABLES:
            hooks = OrderedDict(state[table])
            if wrap_hook is guard_hook:  # torch also calls each global hook itself, unguarded
                hooks |= {k: h for k, h in _get_global_hooks(table).items() if is_user_hook(h)}
            state[table] = OrderedDict(
                (key, wrap_hook(hook, module, name) if wrap_hook and is_user_hook(hook) else hook)
                for key, hook in hooks.items()
                if wrap_hook or not is_user_hook(hook)
            )
        state["_modules"] = {
            key: None if child is None else copy_module(child, f"{name}.{key}".lstrip("."))
            for key, child in state["_modules"].items()
        }
        return copies[id(module)]

    def rebind(value: Any) -> Any:
        if isinstance(value, PreTrainedConfig) and id(value) not in copies:
            state = vars(copy_object(value))
            state |= {key: rebind(item) for key, item in state.items() if isinstance(item, PreTrainedConfig)}
        if isinstance(value, MethodType):
            return MethodType(value.__func__, copies.get(id(value.__self__), value.__self__))
        if isinstance(value, partial):
            return update_wrapper(partial(value.func, *map(rebind, value.args), **value.keywords), value)
        if callable(value) and "_torchdynamo_orig_callable" in getattr(value, "__dict__", ()):
            return rebind(value._torchdynamo_orig_callable)
        return copies.get(id(value), value)

    replica = copy_module(root, "")
    for state in [vars(module) for module in copies.values()]:
        state |= {key: rebind(state[key]) for key in state.keys() - MODULE_ATTRIBUTES}
    return replica


def _get_global_hooks(table: str) -> dict[int, Hook]:
    return getattr(torch.nn.modules.module, f"_global{table}")


def get_hook_tables(model: nn.Module) -> list[tuple[str, dict[int, Hook]]]:
    """Every table of forward hooks that acts on `model`, with the name of its module."""
    tables = [("every module", _get_global_hooks(table)) for table in HOOK_TABLES]
    return tables + [
        (name or "the model", getattr(module, table))
        for name, module in model.named_modules()
        for table in HOOK_TABLES
    ]


def is_user_hook(hook: Hook) -> bool:
    return not (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith(LIBRARY_PREFIXES)


def allow_hook(hook: Hook, module: nn.Module, name: str) -> Hook:
    """Call `hook` with the module on which the user registered it."""
    return lambda _, *arguments: hook(module, *arguments)


def guard_hook(hook: Hook, module: nn.Module, name: str) -> Hook:
    """Call `hook`, and raise if it changes a tensor."""

    def call(_: nn.Module, *arguments: Any) -> Any:
        before = [tensor.clone() for tensor in _get_tensors(arguments)]
        result = hook(module, *arguments)
        # A hook returns its last argument, or all of them if it is a pre-hook that takes keywords.
        is_identity = result is None or _are_equal(result, arguments[-1]) or _are_equal(result, arguments)
        if not (is_identity and _are_equal(arguments, before)):
            raise InvalidIntervention(
                f"The hook {getattr(hook, '__qualname__', hook)} on {name or 'the model'} already changes the "
                "model, so no pass would be clean. Remove it, or measure it with studylib.external."
            )
        return result

    return call


def _get_tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _are_equal(first: Any, second: Any) -> bool:
    left, right = _get_tensors(first), _get_tensors(second)
    return len(left) == len(right) and all(
        x.shape == y.shape and torch.allclose(x, y.to(x), rtol=0, atol=0, equal_nan=True)
        for x, y in zip(left, right, strict=True)
    )
