"""Point clouds that are hard for samplers and neighbour searches, about one unit across."""

import contextlib

import torch


def surface(batch, size, dimensions=3):
    return torch.nn.functional.normalize(torch.randn(batch, size, dimensions), dim=-1) / 2


def raster(batch, size):
    """In the order of a depth image's pixels."""
    pixels = torch.arange(size)
    x, y = (pixels % 40 / 40).expand(batch, -1), (pixels // 40 / 40).expand(batch, -1)
    return torch.stack([x, y, (3 * x).sin() / 4 + torch.rand(batch, size) / 100], -1)


def lattice(batch, size):
    """Exact ties and duplicates."""
    return torch.randint(8, (batch, size, 3)) / 8


def rounded_lattice(batch, size):
    """Ties that only the rounding of the distances breaks."""
    return torch.randint(11, (batch, size, 3)) * 0.1


def clusters(batch, size):
    return torch.rand(batch, 4, 3)[:, torch.randint(4, (size,))] + 1e-3 * torch.randn(batch, size, 3)


def mostly_one_point(batch, size):
    return surface(batch, size) * (torch.rand(batch, size, 1) < 0.03)


def outliers(batch, size):
    """Some are so far away that their squared distances, or even their differences, overflow."""
    points = surface(batch, size)
    points[:, 5:11, 0] = torch.tensor([1e6, -1e12, 1e25, 3.4e38, -3.4e38, 3.4e38])
    return points


def non_finite(batch, size):
    points = surface(batch, size)
    points[:, ::5, 0], points[:, 1::7, 1], points[:, 2::11, 2] = torch.nan, torch.inf, -torch.inf
    return points


def far_origin(batch, size):
    """Neighbouring floats are 1/16 apart on one axis."""
    return surface(batch, size) + torch.tensor([1e6, -3e4, 500.0])


KINDS = [
    surface,
    raster,
    lattice,
    rounded_lattice,
    clusters,
    mostly_one_point,
    outliers,
    non_finite,
    far_origin,
]


def on_device(backend, function, *arguments, **options):
    def moved(value):
        return value.to(backend.device) if isinstance(value, torch.Tensor) else value

    result = function(*map(moved, arguments), **{name: moved(value) for name, value in options.items()})
    return result.cpu() if isinstance(result, torch.Tensor) else tuple(part.cpu() for part in result)


@contextlib.contextmanager
def thread_count(threads):
    previous = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(previous)
