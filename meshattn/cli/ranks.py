"""The processes that torchrun starts for one command."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

_LONGEST_WAIT = timedelta(days=20)  # for the slowest rank's share of a batch


def own_rank() -> tuple[int, int]:
    """This process's rank, and how many there are."""
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


@contextmanager
def meeting() -> Iterator[Callable[[Any], list[Any]]]:
    """Yields a function that waits for all ranks to call it, and returns the value that each gave.

    Processes that torchrun did not start cannot reach each other, and get their own value alone.
    """
    from torch import distributed

    if not distributed.is_torchelastic_launched():
        yield lambda value: [value]
        return

    def exchange(value: Any) -> list[Any]:
        values = [None] * distributed.get_world_size()
        distributed.all_gather_object(values, value)
        return values

    distributed.init_process_group("gloo", timeout=_LONGEST_WAIT)
    try:
        yield exchange
    finally:
        distributed.destroy_process_group()
