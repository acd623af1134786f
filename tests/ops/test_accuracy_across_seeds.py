"""The accuracy rule on the root mean square over seeds.

On one seed the rule compares two random rounding errors, so it can pass or fail by chance.
"""

from functools import partial

import pytest
import torch

from meshattn import ops
from meshattn.ops.reference import attention as attention_reference
from meshattn.ops.reference import correspondence as correspondence_reference
from tests.ops import attention_cases, correspondence_cases
from tests.ops.accuracy import measure_errors

SEEDS = range(1, 21)


def assert_accurate_across_seeds(create_problem, device):
    samples = []
    for seed in SEEDS:
        torch.manual_seed(seed)
        samples.append(measure_errors(*create_problem(), device))
    for name in samples[0]:
        error, bound = torch.stack([sample[name] for sample in samples]).square().mean(0).sqrt()
        assert error <= bound, f"{name}: RMS error {error:.3g}, allowed {bound:.3g}"


@attention_cases.every_variant
@attention_cases.both_kinds
def test_attention(backend, kind):
    def create_problem():
        ring, inputs = attention_cases.small_problem(kind)
        return attention_cases.attention(ring), attention_cases.attention(ring, attention_reference), inputs

    assert_accurate_across_seeds(create_problem, backend.device)


@correspondence_cases.every_variant
@pytest.mark.parametrize(("dimension", "sigma"), [(4, 0.1), (4, 0.03), (1, 0.1), (27, 0.1)])
def test_soft_correspondence(backend, dimension, sigma):
    def create_problem():
        op, reference = (
            partial(module.soft_correspondence, sigma=sigma) for module in (ops, correspondence_reference)
        )
        return op, reference, correspondence_cases.random_inputs(batch=1, dimension=dimension)

    assert_accurate_across_seeds(create_problem, backend.device)
