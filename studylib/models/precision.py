"""Float32 arithmetic on stored weights: exact on half-precision weights, and through oneDNN on x86."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

HALF_DTYPES = (torch.bfloat16, torch.float16)
# With AVX-512, oneDNN can be twice as fast as torch's default. With AVX2 it is slower.
HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
MIN_ONEDNN_MULTIPLICATIONS = 2**18  # below this, the set-up costs more than it saves
MAX_UPCAST_ELEMENTS = 2**24
MAX_PRODUCT_ERROR = 1e-4

type Product = Callable[[Tensor, Tensor], Tensor]
"""x [rows, inputs] in float32 times the transpose of weight [outputs, inputs], as float32."""


def multiply_upcast(x: Tensor, weight: Tensor, *, onednn: bool = False) -> Tensor:
    """Upcast `weight` for this product only, a bounded number of rows at a time."""
    if weight.dtype != torch.float32:
        blocks = weight.split(max(1, MAX_UPCAST_ELEMENTS // weight.shape[1]))
        products = [multiply_upcast(x, block.float(), onednn=onednn) for block in blocks]
        return products[0] if len(products) == 1 else torch.cat(products, dim=1)
    # On a transposed weight, such as that of GPT-2's Conv1D, oneDNN ran at as little as half of torch's speed.
    if (
        onednn
        and x.is_cpu
        and weight.is_contiguous()
        and x.numel() * len(weight) >= MIN_ONEDNN_MULTIPLICATIONS
    ):
        return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    return functional.linear(x, weight)


def multiply_split(x: Tensor, weight: Tensor) -> Tensor:
    """x = high + low, both in the weight's dtype: two tensor-core products with float32 accumulation."""
    if not weight.is_cuda or weight.dtype == torch.float32:
        return multiply_upcast(x, weight)
    return compute_split_product(x, weight, lambda a, b: torch.mm(a, b, out_dtype=torch.float32))


def compute_split_product(x: Tensor, weight: Tensor, multiply: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    scale = None
    if weight.dtype == torch.float16:  # its range is narrow, so each row is scaled into it
        scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 1024
        x = x / scale
    parts = x.new_empty((2, *x.shape), dtype=weight.dtype)
    torch.sub(x, parts[0].copy_(x), out=parts[1])
    high, low = multiply(parts.flatten(0, 1), weight.T).chunk(2)
    return high + low if scale is None else (high + low).mul_(scale)


def measure_product_error(product: Product, weight: Tensor) -> float:
    """The relative error of `product` on some rows of `weight`, against float64."""
    weight = weight.detach()[:256]
    x = torch.randn(64, weight.shape[1], generator=torch.Generator().manual_seed(0))
    expected = x.double() @ weight.cpu().double().T
    error = product(x.to(weight.device), weight).cpu() - expected
    return float(error.norm() / expected.norm().clamp(min=1e-30))


class _DifferentiableProduct(torch.autograd.Function):
    """Saves the stored weight for the backward pass, and no float32 copy of it."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, product: Product) -> Tensor:
        context.weight, context.product = weight, product
        return product(x, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return context.product(gradient.contiguous(), context.weight.T), None, None


class Float32Weight(Tensor):
    """Presents `stored` as a float32 tensor without copying it.

    Linear layers, GPT-2's Conv1D and embeddings read `stored` directly. Any other operation upcasts it.
    """

    stored: Tensor
    product: Product

    def __new__(cls, stored: Tensor, product: Product) -> "Float32Weight":
        weight = Tensor._make_wrapper_subclass(
            cls, stored.shape, strides=stored.stride(), dtype=torch.float32, device=stored.device
        )
        weight.stored, weight.product = stored, product
        return weight

    def apply_linear(self, x: Tensor, bias: Tensor | None, *, transposed: bool = False) -> Tensor:
        rows, weight = x.reshape(-1, x.shape[-1]).float(), self.stored.T if transposed else self.stored
        if rows.requires_grad:
            output = _DifferentiableProduct.apply(rows, weight, self.product)
        else:
            output = self.product(rows, weight)
        return (output if bias is None else output.add_(bias)).view(*x.shape[:-1], len(weight))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and not kwargs and isinstance(args[1], cls):
            return args[1].apply_linear(args[0], args[2] if args[2:] else None)
        if func is torch.addmm and not kwargs and isinstance(args[2], cls):
            return args[2].apply_linear(args[1], args[0], transposed=True)
        if func is functional.embedding and isinstance(args[1], cls):
            return functional.embedding(args[0], args[1].stored).float()
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func.is_view and isinstance(args[0], cls):  # such as one expert of many
            views = func(args[0].stored, *args[1:], **(kwargs or {}))
            return tree_map_only(Tensor, lambda view: cls(view, args[0].product), views)
        args, kwargs = tree_map_only(cls, lambda weight: weight.stored.float(), (args, kwargs or {}))
        return func(*args, **kwargs)


def convert_weight(tensor: Tensor, product: Product, *, reroute_float32: bool) -> Tensor:
    """`tensor` as a replica in float32 holds it. Only vectors, such as biases and gains, are copied."""
    is_half = tensor.dtype in HALF_DTYPES
    if type(tensor) not in (Tensor, nn.Parameter):
        return tensor
    if tensor.is_meta:  # accelerate casts an offloaded weight to its placeholder's dtype as it loads it
        return nn.Parameter(tensor.float(), requires_grad=False) if is_half else tensor
    if tensor.ndim < 2:
        return tensor.detach().float() if is_half else tensor
    is_large = tensor.dtype == torch.float32 and tensor.ndim == 2 and tensor.numel() >= 2**14
    return Float32Weight(tensor.detach(), product) if is_half or (reroute_float32 and is_large) else tensor
