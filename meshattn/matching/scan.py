"""A scan, prepared for matching."""

import hashlib
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from meshattn import ops
from meshattn.geometry.cleaning import CleanMesh, clean_mesh
from meshattn.geometry.normals import vertex_normals
from meshattn.geometry.proximity import build_incident_faces, project_to_surface
from meshattn.geometry.resampling import coarsened, places_near, subdivided
from meshattn.geometry.spectrum import Spectrum, mesh_spectrum
from meshattn.geometry.triangles import face_areas, vertex_areas
from meshattn.io.meshes import as_mesh, read_mesh
from meshattn.matching.cache import cached

if TYPE_CHECKING:
    import trimesh

type ScanSource = str | Path | trimesh.Trimesh | Scan
type Device = torch.device | str
type NamedTensors = Mapping[str, Tensor]

EIGENPAIRS = 320
DESCRIPTOR_MODES = 200
SHOT_RADIUS = 0.05
FEWEST_VERTICES, USUAL_VERTICES, MOST_VERTICES = 2000, 5000, 6000
_APART = 0.02  # at area 1
# Part of every cache key: raise it when preparation gives other results than before.
_RECIPE = 3


def resolve_device(device: Device) -> torch.device:
    """Return `device` with its index, which "cuda" alone leaves to the current device."""
    return torch.empty(0, device=device).device


def _digest(*arrays: np.ndarray) -> str:
    content = hashlib.sha256(repr([array.shape for array in arrays]).encode())
    for array in arrays:
        content.update(np.ascontiguousarray(array).data)
    return content.hexdigest()


def _even_count(vertices: np.ndarray, faces: np.ndarray) -> float:
    """The vertices that an even mesh would need to be as fine as this one is over most of its area."""
    areas = vertex_areas(vertices, faces)
    return areas.sum() ** 2 / (areas @ areas)


class WorkingMesh(NamedTuple):
    vertices: Tensor  # (n, 3) float32, centred, with area one
    faces: Tensor  # (F, 3) int64, wound outwards
    normals: Tensor  # (n, 3)
    areas: Tensor  # (n,)


class Places(NamedTuple):
    corners: Tensor  # (V, 3) int64 working vertices
    weights: Tensor  # (V, 3) float32 barycentric weights


class Scan:
    """A mesh as its file has it, with the clean surface in it and the small copy that matching runs on.

    Attributes:
        vertices, faces: The file's own, in NumPy.
        digest: Identifies them by content.
        clean: The welded surface without debris.
        working: That surface with 2,000 to 6,000 vertices, at `(file - centre) * scale`.

    Attributes and properties are on the CPU. Each `get_` method gives the same data on a device, where it is
    computed if it is not cached, and stays for the life of the scan.
    """

    def __init__(
        self, vertices: ArrayLike, faces: ArrayLike, name: str = "the mesh", *, cache: bool = True
    ) -> None:
        """Without `cache`, nothing is read from or left on the disk."""
        self.name = name
        self.vertices, self.faces = as_mesh(vertices, faces, name)
        self.digest = _digest(self.vertices, self.faces)
        self._uses_cache = cache
        self._memoized: dict[Hashable, Any] = {}

        arrays = self._cached(f"meshes {self.digest}", self._meshes)
        self.clean = CleanMesh(arrays["vertex_ids"], arrays["clean_faces"], arrays["owners"])
        self.centre, self.scale = arrays["centre"], float(arrays["scale"])
        self._homes = arrays["homes"]
        points, triangles = torch.from_numpy(arrays["vertices"]).float(), torch.from_numpy(arrays["faces"])
        areas = torch.from_numpy(arrays["areas"]).float()
        self.working = WorkingMesh(points, triangles, vertex_normals(points, triangles), areas)

    @classmethod
    def open(cls, source: ScanSource, *, cache: bool = True) -> "Scan":
        if isinstance(source, Scan):
            return source
        if isinstance(source, str | Path):
            return cls(*read_mesh(source), str(source), cache=cache)
        if not hasattr(source, "vertices"):
            raise TypeError(f"a scan must be a path or a trimesh.Trimesh, got {type(source).__name__}")
        return cls(source.vertices, getattr(source, "faces", ()), cache=cache)

    def with_faces(self, faces: np.ndarray) -> "Scan":
        return Scan(self.vertices, faces, self.name, cache=self._uses_cache)

    @cached_property
    def places(self) -> Places:
        """Where each of the file's vertices is on the working mesh. Debris goes to the nearest surface."""
        return self.get_places("cpu")

    @cached_property
    def dropped_share(self) -> float:
        """How much of the file's area is in loose pieces that are not part of the clean surface."""
        stand_ins = self.vertices[self.clean.vertex_ids[self.clean.owners]]
        is_apart = np.linalg.norm(self.vertices - stand_ins, axis=1) * self.scale > _APART
        loose = self.faces[is_apart[self.faces].all(1)]
        area = face_areas(self.vertices, loose).sum() * self.scale**2
        return float(area / (1 + area))

    @cached_property
    def spectrum(self) -> Spectrum:
        """The working mesh's lowest Laplacian eigenpairs."""
        return self.get_spectrum("cpu")

    @cached_property
    def descriptors(self) -> Tensor:
        """SHOT descriptors in the basis of the first eigenvectors: (200, 352)."""
        # Eigenvectors computed anew may have other signs, which any few rows of them show.
        basis = _digest(self.spectrum.vectors[::100].numpy())
        return self.load_tensors(
            f"shot {SHOT_RADIUS} {DESCRIPTOR_MODES} {basis}",
            lambda: {"shot": _compute_descriptors(self.working, self.spectrum)},
            "cpu",
        )["shot"]

    def get_working_mesh(self, device: Device) -> WorkingMesh:
        return self.memoize(
            "working", device, lambda: WorkingMesh(*(part.to(device) for part in self.working))
        )

    def get_places(self, device: Device) -> Places:
        return Places(
            **self.load_tensors(f"places {self.digest}", lambda: self._compute_places(device), device)
        )

    def get_spectrum(self, device: Device) -> Spectrum:
        def compute_spectrum() -> NamedTensors:
            return mesh_spectrum(*self._working_arrays(), EIGENPAIRS, device)._asdict()

        return Spectrum(**self.load_tensors(f"spectrum {EIGENPAIRS}", compute_spectrum, device))

    def get_descriptors(self, device: Device) -> Tensor:
        if torch.device(device).type == "cpu":
            return self.descriptors
        # Two launches, which cost less than the disk cache would.
        return _compute_descriptors(self.get_working_mesh(device), self.get_spectrum(device))

    def to_working(self, points: np.ndarray) -> np.ndarray:
        return (points - self.centre) * self.scale

    def from_working(self, points: np.ndarray) -> np.ndarray:
        return points / self.scale + self.centre

    def working_points(self, points: ArrayLike) -> Tensor:
        """Any number of points in the file's frame, as float32 (N, 3) in the working frame."""
        return torch.from_numpy(self.to_working(np.reshape(points, (-1, 3)))).float()

    def memoize[Value](self, name: Hashable, device: Device, compute: Callable[[], Value]) -> Value:
        """Return `compute()`, which runs once per `name` and `device` for the life of the scan."""
        key = name, resolve_device(device)
        if key not in self._memoized:
            self._memoized[key] = compute()
        return self._memoized[key]

    def load_tensors(self, name: str, compute: Callable[[], NamedTensors], device: Device) -> NamedTensors:
        """Return `compute()` on `device`, from memory or the disk cache if possible.

        `name` must identify everything but the working mesh that the result depends on. Every device gets a
        copy of one result, because eigenvectors that are computed twice may differ in sign.
        """
        if name not in self._memoized:
            self._memoized[name] = self._read_or_compute(name, compute) if self._uses_cache else compute()
        tensors = self._memoized[name]
        return self.memoize(name, device, lambda: {key: value.to(device) for key, value in tensors.items()})

    def _read_or_compute(self, name: str, compute: Callable[[], NamedTensors]) -> NamedTensors:
        computed: dict[str, Tensor] = {}

        def compute_arrays() -> dict[str, np.ndarray]:
            computed.update(compute())
            return {key: value.cpu().numpy() for key, value in computed.items()}

        arrays = self._cached(f"{name} {_digest(*self._working_arrays())}", compute_arrays)
        return computed or {key: torch.from_numpy(array) for key, array in arrays.items()}

    def _cached(self, what: str, compute: Callable[[], Mapping[str, np.ndarray]]) -> Mapping[str, np.ndarray]:
        return cached(f"{_RECIPE} {what}", compute) if self._uses_cache else compute()

    def _working_arrays(self) -> tuple[np.ndarray, np.ndarray]:
        return self.working.vertices.double().numpy(), self.working.faces.numpy()

    def _meshes(self) -> dict[str, np.ndarray]:
        clean = clean_mesh(self.vertices, self.faces, self.name)
        # In float64, before a far-off origin or odd units cost any digits.
        vertices = self.vertices[clean.vertex_ids]
        origin, extent = vertices.mean(0), np.ptp(vertices, axis=0).max()
        vertices, faces, homes = (vertices - origin) / extent, clean.faces, np.arange(len(vertices))
        if len(vertices) >= FEWEST_VERTICES and _even_count(vertices, faces) < FEWEST_VERTICES / 2:
            vertices, faces = subdivided(vertices, faces, len(vertices) + 2 * USUAL_VERTICES)
        if len(vertices) > MOST_VERTICES:
            vertices, faces, cells = coarsened(vertices, faces, USUAL_VERTICES)
            homes = cells[homes]
        if not len(faces):
            raise ValueError(f"{self.name} is too thin to match: it is a line rather than a surface")
        if len(vertices) < FEWEST_VERTICES:
            vertices, faces = subdivided(vertices, faces, USUAL_VERTICES)
        areas = vertex_areas(vertices, faces)
        centre, size = np.average(vertices, 0, areas), np.sqrt(areas.sum())
        return {
            "vertex_ids": clean.vertex_ids,
            "clean_faces": clean.faces,
            "owners": clean.owners,
            "centre": origin + centre * extent,
            "scale": np.array(1 / (size * extent)),
            "vertices": (vertices - centre) / size,
            "faces": faces,
            "areas": areas / areas.sum(),
            "homes": homes,
        }

    def _compute_places(self, device: Device) -> NamedTensors:
        points = self.to_working(self.vertices[self.clean.vertex_ids])
        if torch.device(device).type == "cpu":
            corners, weights = map(
                torch.from_numpy, places_near(points, self._homes, *self._working_arrays())
            )
        else:
            mesh = self.get_working_mesh(device)
            arrays = points, self._homes, build_incident_faces(self.working.faces.numpy())
            queries, seeds, incident_faces = (torch.from_numpy(array).to(device) for array in arrays)
            corners, weights = project_to_surface(queries, seeds, mesh.vertices, mesh.faces, incident_faces)
        owners = torch.from_numpy(self.clean.owners).to(device)
        return {"corners": corners[owners], "weights": weights.float()[owners]}


def _compute_descriptors(mesh: WorkingMesh, spectrum: Spectrum) -> Tensor:
    shot = ops.shot(mesh.vertices[None], mesh.normals[None], SHOT_RADIUS)[0]
    return (spectrum.vectors[:, :DESCRIPTOR_MODES].T * spectrum.mass) @ shot
