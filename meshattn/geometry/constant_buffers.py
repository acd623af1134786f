"""A module whose non-persistent buffers survive deferred initialization."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn


class ConstantBufferModule(nn.Module):
    """Keeps the values of its non-persistent buffers through `.to("meta")` and `to_empty`.

    Such buffers are not in a state dict, so `load_state_dict` could not restore them.
    """

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        values: dict[str, Tensor] = vars(self).pop("_values_of_meta_buffers", {})
        buffers = dict(self.named_buffers(recurse=False, remove_duplicate=False))
        names = self._non_persistent_buffers_set & buffers.keys()
        values |= {name: buffers[name] for name in names if not buffers[name].is_meta}
        super()._apply(fn, recurse)
        for name in names:
            buffer = self.get_buffer(name)
            if buffer.is_meta:
                if name in values:
                    vars(self).setdefault("_values_of_meta_buffers", {})[name] = values[name]
            elif name not in values:
                raise RuntimeError(
                    f"{type(self).__name__}.{name} was created on the meta device and is in no state dict, "
                    'so it has no values; construct the module on a real device, then call .to("meta")'
                )
            elif buffer is not values[name]:
                with torch.no_grad():
                    buffer.copy_(values[name])
        return self
