"""An op that runs outside the graph stays opaque to torch.compile."""

import subprocess
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounter

import meshattn.ops  # noqa: F401 (registers the ops)

POINTS = torch.rand(1, 20, 3, generator=torch.Generator().manual_seed(0))
CALLS = {
    "without a gradient": lambda x: torch.ops.meshattn.farthest_point_sample(x, 4, None, None, 0),
    "with a gradient": lambda x: torch.ops.meshattn.knn(x, x, 4, None, None)[0],
}


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_dynamo_does_not_trace_the_kernel_wrapper(call, requires_grad):
    torch.compiler.reset()
    points, counter = POINTS.clone().requires_grad_(requires_grad), CompileCounter()
    # As after a graph break, this frame runs eagerly while Dynamo watches the frames that it calls.
    outside_the_graph = torch.compiler.disable(call, recursive=False)
    result = torch.compile(lambda x: outside_the_graph(x), backend=counter)(points)
    assert counter.frame_count == 0
    assert torch.equal(result, call(points))


def test_eager_calls_do_not_import_dynamo():
    script = (
        "import sys, torch, meshattn.ops as ops; x = torch.rand(1, 9, 3); ops.knn(x, x, 2);"
        "sys.exit('torch._dynamo' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
