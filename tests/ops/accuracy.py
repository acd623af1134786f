"""The accuracy rule: a kernel's error against float64 is at most twice plain PyTorch's own."""

import torch

# PyTorch's error can be zero by luck on tiny inputs, so a few roundings of the largest value are allowed too.
FLOOR_IN_ROUNDINGS = 4


def outputs_and_gradients(function, inputs, dtype, device):
    inputs = [tensor.detach().to(device, dtype).requires_grad_() for tensor in inputs]
    outputs = function(*inputs)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    generator = torch.Generator().manual_seed(1)
    cotangents = [torch.randn(output.shape, generator=generator).to(output) for output in outputs]
    gradients = torch.autograd.grad(outputs, inputs, cotangents, materialize_grads=True)
    named = {f"output {index}": output for index, output in enumerate(outputs)}
    named |= {f"gradient of input {index}": gradient for index, gradient in enumerate(gradients)}
    return {name: tensor.detach().cpu().double() for name, tensor in named.items()}


def measure_errors(op, reference, inputs, device):
    """Return the error and its bound for each output, and for each gradient under random cotangents."""
    exact = outputs_and_gradients(reference, inputs, torch.float64, "cpu")
    # On the CPU for every device, so that all backends meet one bound, which TF32 cannot widen.
    plain = outputs_and_gradients(reference, inputs, torch.float32, "cpu")
    ours = outputs_and_gradients(op, inputs, torch.float32, device)
    errors = {}
    for name, expected in exact.items():
        assert ours[name].shape == expected.shape, name
        if expected.numel():
            floor = FLOOR_IN_ROUNDINGS * torch.finfo(torch.float32).eps * expected.abs().max()
            bound = 2 * (plain[name] - expected).abs().max() + floor
            errors[name] = torch.stack([(ours[name] - expected).abs().max(), bound])
    return errors


def assert_as_accurate_as_torch(op, reference, inputs, device):
    """Both functions take the float32 `inputs`."""
    for name, (error, bound) in measure_errors(op, reference, inputs, device).items():
        assert error <= bound, f"{name}: error {error:.3g}, allowed {bound:.3g}"
