"""Registration through torch.library, so that the ops survive torch.compile and torch.export."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from meshattn.ops.gradients import one_by_one, register_gradient
from meshattn.ops.tracing import hide_from_dynamo

_library = torch.library.Library("meshattn", "DEF")
_FLOAT_TYPE = re.compile(r"\bfloat\b")


def define(
    schema: str,
    allocate: Callable[..., Any],
    launch: Callable[..., None],
    *,
    setup_context: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Register `torch.ops.meshattn.<name>` and return a function that calls it with positional arguments.

    `allocate(*arguments)` checks the arguments and returns the empty outputs; it is the fake kernel too.
    `launch(outputs, *arguments)` fills them, and receives every tensor contiguous.
    Without `backward`, the outputs carry no gradient.

    torch.compile specializes on each `float` argument of a custom op. An op that has any is therefore also
    registered as `dynamic_<name>`, which takes them as CPU scalar tensors and serves symbolic values.
    `allocate` must accept 1.0 for each, and `backward` may pass a saved one only to another op.
    """

    def kernel(*arguments: Any) -> Any:
        outputs = allocate(*arguments)
        launch(outputs, *[value.contiguous() if isinstance(value, Tensor) else value for value in arguments])
        return outputs

    op = _register_op(schema, kernel, allocate, setup_context, backward)
    float_indices = [index for index, each in enumerate(op._schema.arguments) if str(each.type) == "float"]
    if not float_indices:
        return op

    def convert_floats(arguments: Sequence[Any], convert: Callable[[Any], Any]) -> list[Any]:
        return [convert(value) if index in float_indices else value for index, value in enumerate(arguments)]

    dynamic_op = _register_op(
        "dynamic_" + _FLOAT_TYPE.sub("Tensor", schema),
        lambda *arguments: kernel(*convert_floats(arguments, float)),
        lambda *arguments: allocate(*convert_floats(arguments, lambda _: 1.0)),
        setup_context,
        backward,
        tags=[torch.Tag.cudagraph_unsafe],  # the host reads the values, which a CUDA graph would freeze
    )

    def call_op(*arguments: Any) -> Any:
        for index in float_indices:
            if _is_dynamic(arguments[index]):
                return dynamic_op(*convert_floats(arguments, _create_scalar_tensor))
        return op(*arguments)

    return call_op


def _is_dynamic(value: float | Tensor) -> bool:
    if isinstance(value, Tensor):
        return True
    return torch.compiler.is_compiling() and not torch.fx.experimental.symbolic_shapes.has_static_value(value)


def _create_scalar_tensor(value: float | Tensor) -> Tensor:
    """torch.compile keeps a float symbolic through a multiplication, but not through `torch.tensor`."""
    return torch.ones((), dtype=torch.float64, device="cpu") * value


def _register_op(
    schema: str,
    kernel: Callable[..., Any],
    allocate: Callable[..., Any],
    setup_context: Callable[..., None] | None,
    backward: Callable[..., Any] | None,
    tags: Sequence[torch.Tag] = (),
) -> Any:
    name = _library.define(schema, tags=tags)
    op = getattr(torch.ops.meshattn, name).default
    hide_from_dynamo(kernel)
    _library.impl(name, kernel, "CPU")
    _library.impl(name, kernel, "CUDA")
    torch.library.register_fake(f"meshattn::{name}", allocate, lib=_library)
    if backward is None:
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_vmap(op, one_by_one(op), lib=_library)
    else:
        register_gradient(_library, name, kernel, setup_context, backward)
    return op


def no_second_derivative(ops: str) -> Callable[..., None]:
    """The `backward` of a backward op. Without it, a second derivative would silently be zero."""

    def refuse(ctx: Any, *gradients: Tensor) -> None:
        raise RuntimeError(f"{ops} have no second derivative")

    return refuse
