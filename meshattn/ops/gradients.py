"""Attaches a gradient formula to a registered op.

`torch.library.register_autograd` takes several times as long as a small kernel, refuses `torch.func`, and
lets a forward-mode derivative through as zero. This does its job without those faults.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import _C, Tensor
from torch.autograd import Function, forward_ad

from meshattn.ops.tracing import hide_from_dynamo

# What the dispatcher sees of ordinary dense tensors, when nothing traces or transforms the call.
_PLAIN_KEYS = {
    _C.DispatchKeySet(getattr(_C.DispatchKey, device))
    .add(getattr(_C.DispatchKey, f"Autograd{device}"))
    .raw_repr()
    for device in ("CPU", "CUDA")
}


def register_gradient(
    library: torch.library.Library,
    name: str,
    kernel: Callable[..., Any],
    setup_context: Callable[..., None] | None,
    backward: Callable[..., Any],
) -> None:
    """`kernel` is the op's implementation. The others are as in a `torch.autograd.Function`."""
    op = getattr(torch.ops.meshattn, name).default
    save = setup_context or (lambda ctx, inputs, output: None)

    def run_and_save(ctx: Any, *arguments: Any) -> Any:
        outputs = kernel(*arguments)
        save(ctx, arguments, outputs)
        return outputs

    def below_autograd(*arguments: Any) -> Any:
        with _C._AutoDispatchBelowAutograd():
            return op(*arguments)

    def refuse_tangents(ctx: Any, *tangents: Tensor) -> None:
        raise NotImplementedError(f"meshattn's {name} has no forward-mode derivative; use reverse mode")

    direct = _function(name, forward=run_and_save, backward=backward)
    general = _function(
        name,
        forward=below_autograd,
        setup_context=save,
        backward=backward,
        jvp=refuse_tangents,
        vmap=one_by_one(op),
    )
    # Function.apply itself only adds the handling of torch.func, which plain keys rule out.
    apply_directly = super(Function, direct).apply

    def differentiate(keys: _C.DispatchKeySet, *arguments: Any) -> Any:
        if forward_ad._current_level >= 0:
            return general.apply(*arguments)
        is_plain = keys.raw_repr() in _PLAIN_KEYS
        if torch.is_grad_enabled():
            for value in arguments:
                if getattr(value, "requires_grad", False):
                    return apply_directly(*arguments) if is_plain else general.apply(*arguments)
        return kernel(*arguments) if is_plain else below_autograd(*arguments)

    hide_from_dynamo(differentiate)
    hide_from_dynamo(below_autograd)
    library.impl(name, differentiate, "Autograd", with_keyset=True)
    library.impl(name, general.apply, "FuncTorchDynamicLayerFrontMode")


def one_by_one(op: Callable[..., Any]) -> Callable[..., Any]:
    """A `torch.vmap` rule that calls the op on each item."""

    def rule(info: Any, dimensions: tuple[Any, ...], *arguments: Any) -> Any:
        def split_items(value: Any, dimension: Any) -> Sequence[Any]:
            if not isinstance(dimension, int):
                return [value] * max(info.batch_size, 1)
            # An empty batch runs one item of zeros, which gives the outputs' shapes and their autograd graph.
            return value.unbind(dimension) if info.batch_size else [value.sum(dimension, dtype=value.dtype)]

        def stack_items(items: Sequence[Tensor]) -> Tensor:
            return torch.stack(list(items))[: info.batch_size]

        results = list(map(op, *map(split_items, arguments, dimensions)))
        if isinstance(results[0], Tensor):
            return stack_items(results), 0
        return tuple(map(stack_items, zip(*results, strict=True))), (0,) * len(results[0])

    return rule


def _function(name: str, **methods: Callable[..., Any]) -> Any:
    """The class's name is what `grad_fn`, the profiler and anomaly detection show."""
    members = {method: staticmethod(body) for method, body in methods.items()}
    return type(name.title().replace("_", ""), (Function,), members)
