import pytest
import torch

from bench import memory, timing

CPU = torch.device("cpu")


def test_calls_take_turns_and_slow_ones_stop_early():
    now, order = [0.0], []

    def taking(seconds):
        def call():
            now[0] += seconds
            order.append(seconds)

        return call

    fast, medium, slow = timing.interleaved_samples(
        [taking(1e-4), taking(0.5), taking(2)], CPU, 0.25, clock=lambda: now[0]
    )
    assert fast == pytest.approx([1e-4] * 21)
    assert medium == pytest.approx([0.5] * 3)
    assert slow == pytest.approx([2])
    assert order[:4] == [1e-4, 0.5, 2, 1e-4]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_peak_memory_counts_what_is_alive_at_once_and_not_the_inputs(device):
    given = torch.ones(1024, device=device)

    def call():
        for _ in range(10):
            pair = given + 1, torch.cat([given, given])
            del pair

    assert memory.peak_bytes(call, torch.device(device)) == 3 * given.nbytes
