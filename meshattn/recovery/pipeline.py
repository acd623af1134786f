"""A whole recording to bodies."""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from meshattn.body import Body
from meshattn.body.linearization import BodyParameters
from meshattn.body.parameters import moved_rigidly
from meshattn.recovery.fitting import FitSettings
from meshattn.recovery.flips import flipped_frames, leftwards
from meshattn.recovery.guesser import are_consecutive_frames
from meshattn.recovery.journal import Journal
from meshattn.recovery.network import OUTPUT_LEVEL
from meshattn.recovery.recording import Recording
from meshattn.recovery.result import Recovery
from meshattn.recovery.scale_check import check_input_scale
from meshattn.recovery.stages import Bodies, Frames, Stages, Weights, validate_meshes, validate_parameters
from meshattn.recovery.timeline import DEFAULT_FRAME_RATE
from meshattn.recovery.units import Cloud

_PART_FRAMES = 240  # in one part of a journal; a multiple of the batch sizes
# A window of the network never spans a multiple of this frame index, so windows do not depend on batch sizes.
_WINDOW_PERIOD = 10
_CPU_PREDICTION_BATCH_SIZE, _CPU_FIT_BATCH_SIZE, _GPU_BATCH_SIZE = 10, 48, 240
_MAX_DEVICE_PREDICTION_BYTES = 2**30
_SHAPE_FRAMES = 12
_GUESSING_SHARE = 0.45  # of the time, for the progress bar


@torch.no_grad()
def recover(
    clouds: Frames | Path | str,
    *,
    fit: bool = True,
    background: Cloud | None = None,
    mirror: bool = False,
    units: str | None = None,
    clothing: float = FitSettings.clothing,
    weights: Weights = None,
    body: Body | None = None,
    device: str | torch.device = "cpu",
    progress: Callable[[float], None] = lambda share: None,
    journal: Journal | None = None,
) -> Recovery:
    """Find one person in each frame of a recording, and give them a body.

    Args:
        clouds: Frames (N, 3) from one depth camera, or a folder of them.
        fit: Whether to fit the body model after the network. Without it there are no parameters.
        background: The same view with nobody in it.
        mirror: Whether the sensor mirrors its images. The result is then in the true frame, with x negated.
        units: "m", "cm", "mm", "ft" or "in". By default, metric units are inferred from the first frame.
        clothing: From 0, a mesh that follows the clothes, to 1, the body estimated to be under them.
        weights: A network or its file, in place of the shipped one. A network is never modified.
        body: The body that `weights` was trained for, in place of the open one.
        device: Where detection, the network, the fit and validation run.
        progress: Is told what share of the work is done.
        journal: Keeps the work on a long recording as it goes, and gives back what an earlier call finished.
    """
    if isinstance(clouds, (str, os.PathLike)):
        clouds = Recording(clouds)
    if not hasattr(clouds, "__len__") or len(clouds) == 0:
        raise ValueError("clouds must be a sequence of at least one (N, 3) array; Tracker takes a stream")
    if isinstance(clouds, (np.ndarray, Tensor)) and clouds.ndim != 3 and clouds.dtype != object:
        raise ValueError(
            f"clouds must have shape (T, N, 3), got {tuple(clouds.shape)}; put one frame in a list"
        )
    if isinstance(clouds, Recording):
        units, mirror = clouds.units(units), mirror or clouds.is_mirrored
    stages = Stages(
        weights,
        body=body,
        background=background,
        units=units,
        mirror=mirror,
        clothing=clothing,
        device=device,
    )
    is_settled = stages.settle_view(clouds, range(len(clouds)))
    job = _Job(stages, clouds, fit, journal if len(clouds) > _PART_FRAMES else None)
    job.guess("guessed", lambda share: progress(_GUESSING_SHARE * share))
    found = np.flatnonzero(job.result.valid).tolist()
    if found and not is_settled and stages.settle_view(clouds, found):
        # The person was in none of the frames tried first.
        job = _Job(stages, clouds, fit, job.journal)
        job.guess("guessed-again", lambda share: progress(_GUESSING_SHARE * share))
    job.finish(lambda share: progress(_GUESSING_SHARE + (1 - _GUESSING_SHARE) * share))
    check_input_scale(clouds, job.result.valid, stages.in_metres, stages.view, stages.score_best_candidate)
    progress(1)
    return job.result


class _Job:
    """Between the two passes, each frame's first mesh and points stay on the device. On the CPU, or when they
    are too many, they wait in the result's vertices, so a recording needs no more memory than its result."""

    def __init__(self, stages: Stages, clouds: Frames, fit: bool, journal: Journal | None) -> None:
        self.stages, self.clouds, self.fit, self.journal = stages, clouds, fit, journal
        body, count, self.device = stages.body, len(clouds), stages.device
        self.mesh_size = body.hierarchy.sizes[OUTPUT_LEVEL]
        self.point_count = min(stages.network.config.points, len(body.template) - self.mesh_size)
        self.continues = torch.zeros(count, dtype=torch.bool)
        self.leftwards = torch.zeros(count, 3, dtype=torch.float32)
        self.follows_previous = (
            clouds.follows_previous if isinstance(clouds, Recording) else np.ones(count, bool)
        )
        self._previous_cloud: Tensor | None = None  # the network's input for the frame before the next batch

        def unknown(*shape: int) -> np.ndarray:
            return np.full(shape, np.nan, np.float32)

        self.result = Recovery(
            vertices=unknown(count, len(body.template), 3),
            faces=body.faces.cpu().numpy().copy(),
            joints=unknown(count, len(body.joint_names), 3),
            joint_names=body.joint_names,
            valid=np.zeros(count, bool),
            residual=unknown(count),
            poses=unknown(count, 3 * len(body.joint_names)) if fit else None,
            betas=unknown(body.shape_count) if fit else None,
            trans=unknown(count, 3) if fit else None,
            people=0,
            to_camera=stages.view.rotation.numpy(),
            timestamps=clouds.timestamps.copy()
            if isinstance(clouds, Recording)
            else np.arange(count) / DEFAULT_FRAME_RATE,
            frame_files=tuple(file.name for file in clouds.files) if isinstance(clouds, Recording) else None,
        )
        self.predictions = torch.from_numpy(self.result.vertices)[:, : self.mesh_size + self.point_count]
        if self.device.type != "cpu" and self.predictions.nbytes <= _MAX_DEVICE_PREDICTION_BYTES:
            self.predictions = torch.zeros_like(self.predictions, device=self.device)

    def guess(self, label: str, progress: Callable[[float], None]) -> None:
        batch_size = _CPU_PREDICTION_BATCH_SIZE if self.device.type == "cpu" else _GPU_BATCH_SIZE
        arrays = {
            "waiting": self.predictions,
            "valid": torch.from_numpy(self.result.valid),
            "continues": self.continues,
            "leftwards": self.leftwards,
        }
        restored_batches: list[np.ndarray] = []
        for part in _split_batches(np.arange(len(self.clouds)), _PART_FRAMES):
            if self._restore(label, part, arrays):
                restored_batches += _split_batches(part, batch_size)
                continue
            # Whom the finder follows depends on every frame before, so it sees the restored ones again.
            while restored_batches:
                self._detect(restored_batches.pop(0))
            for batch in _split_batches(part, batch_size):
                if detected := self._detect(batch):
                    self._predict(*detected)
                progress(int(batch[-1] + 1) / len(self.clouds))
            self.result.people = self.stages.finder.people
            self._keep(label, part, arrays)

    def _detect(self, batch: np.ndarray) -> tuple[np.ndarray, Tensor, Tensor] | None:
        """Mark the continuous frames. Returns those with a person, its points and the network's inputs."""
        is_found, people = self.stages.find_people(
            (f"clouds[{frame}]", self._read_cloud(frame)) for frame in batch.tolist()
        )
        previous, self._previous_cloud = self._previous_cloud, None
        if people is None:
            return None
        frames, clouds = batch[is_found], self.stages.predictor.sample_inputs(people)
        is_adjacent = (
            np.array([previous is not None, *is_found[:-1]])[is_found] & self.follows_previous[frames]
        )
        earlier = torch.cat([clouds[:1] if previous is None else previous, clouds[:-1]])
        self.continues[frames] = torch.from_numpy(is_adjacent) & are_consecutive_frames(clouds, earlier).cpu()
        self._previous_cloud = clouds[-1:] if is_found[-1] else None
        return frames, people, clouds

    def _read_cloud(self, frame: int) -> Cloud:
        clouds = self.clouds
        return clouds.read_frame(frame, self.device) if isinstance(clouds, Recording) else clouds[frame]

    def _predict(self, frames: np.ndarray, people: Tensor, clouds: Tensor) -> None:
        shares_window = self.continues.numpy()[frames] & (frames % _WINDOW_PERIOD > 0)
        guess = self.stages.predictor.predict(people, clouds, shares_window)
        predictions = torch.cat([guess.meshes, guess.points[:, : self.point_count]], 1)
        self.predictions[frames] = predictions.to(self.predictions.device)
        self.result.valid[frames] = guess.is_person
        directions = leftwards(self.stages.body, guess.meshes).cpu()
        self.leftwards[frames] = directions * torch.from_numpy(guess.is_person)[:, None]

    def finish(self, progress: Callable[[float], None]) -> None:
        result = self.result
        frames = np.flatnonzero(result.valid)
        for frame, neighbor in flipped_frames(self.leftwards, self.continues) if self.fit else ():
            self.predictions[frame, : self.mesh_size] = self.predictions[neighbor, : self.mesh_size]
        shared = self._fit_shape(frames) if self.fit and len(frames) > _SHAPE_FRAMES else (None, None)
        follows = self.continues.numpy()[frames] & (np.diff(frames, prepend=-2) == 1)
        is_between = follows & np.append(follows[1:], False)
        # Each smoothing step reaches one frame further, so this overlap hides every batch boundary.
        overlap = self.stages.fitter.settings.smooth_steps if self.fit else 0
        fields = (*Bodies._fields, "poses", "trans") if self.fit else Bodies._fields
        arrays = {name: torch.from_numpy(getattr(result, name)) for name in fields}
        batch_size = _CPU_FIT_BATCH_SIZE if self.device.type == "cpu" else _GPU_BATCH_SIZE
        # The overlap before a batch is read before results overwrite it.
        earlier = self._load_predictions(frames[:0])
        for part in _split_batches(np.arange(len(frames)), _PART_FRAMES):
            part_end = self._load_predictions(frames[part[len(part) - overlap :]])
            if self._restore("finished", frames[part], arrays):
                earlier = part_end
                continue
            for batch in _split_batches(part, batch_size):
                start, stop = batch[0], batch[-1] + 1
                rows = slice(len(earlier), len(earlier) + len(batch))
                predictions = torch.cat([earlier, self._load_predictions(frames[start : stop + overlap])])
                is_smoothed = is_between[start - len(earlier) : stop + overlap].copy()
                is_smoothed[[0, -1]] = False
                self._finish_batch(frames[batch], predictions, rows, is_smoothed, *shared)
                earlier = predictions[max(rows.stop - overlap, 0) : rows.stop]
                progress(int(stop) / len(frames))
            self._keep("finished", frames[part], arrays)
        for values in (result.vertices, result.joints, result.residual, result.poses, result.trans):
            if values is not None:
                values[~result.valid] = np.nan
        result.people = max(result.people, int(result.valid.any()))

    def _fit_shape(self, frames: np.ndarray) -> tuple[Tensor, Tensor]:
        """The shape and the clothing's thickness, from frames spread over the recording."""
        chosen = frames[np.linspace(0, len(frames) - 1, _SHAPE_FRAMES).round().astype(int)]
        meshes, points = self._load_predictions(chosen).tensor_split([self.mesh_size], 1)
        fitter, meshes = self.stages.fitter, self.stages.network.full_meshes(meshes)
        thickness = fitter.estimate_thickness(points, meshes)
        return fitter.fit(points, meshes, thickness=thickness).betas, thickness

    def _finish_batch(
        self,
        frames: np.ndarray,
        predictions: Tensor,
        rows: slice,
        is_smoothed: np.ndarray,
        betas: Tensor | None,
        thickness: Tensor | None,
    ) -> None:
        """Write the results of `frames`, which are `rows` of the predictions; the other rows are overlap."""
        network, view = self.stages.network, self.stages.view
        meshes, points = predictions.tensor_split([self.mesh_size], 1)
        fields = {}
        if self.fit:
            between = torch.from_numpy(is_smoothed).to(self.device)
            fitted = self.stages.fitter.fit(points, network.full_meshes(meshes), betas, between, thickness)
            parameters = BodyParameters(fitted.poses[rows], fitted.betas, fitted.translation[rows])
            bodies = validate_parameters(network.body, parameters, points[rows])
            rotation, shift = (part.to(self.device) for part in view)
            poses, _, translation = moved_rigidly(network.body, parameters, rotation.T, -shift @ rotation)
            fields = {"poses": poses.flatten(1), "trans": translation}
            self.result.betas = fitted.betas.cpu().numpy()
        else:
            bodies = validate_meshes(network, meshes[rows], points[rows])
        bodies = bodies._replace(
            vertices=view.from_camera(bodies.vertices), joints=view.from_camera(bodies.joints)
        )
        for name, values in (fields | bodies._asdict()).items():
            getattr(self.result, name)[frames] = values.cpu().numpy()

    def _load_predictions(self, frames: np.ndarray) -> Tensor:
        return self.predictions[frames].to(self.device)

    def _keep(self, label: str, frames: np.ndarray, arrays: dict[str, Tensor]) -> None:
        if self.journal:
            rows = {name: values[frames].cpu().numpy() for name, values in arrays.items()}
            whole = {"frames": frames, "people": self.result.people, "betas": self.result.betas}
            self.journal.save(f"{label}-{frames[0]}", rows | whole)

    def _restore(self, label: str, frames: np.ndarray, arrays: dict[str, Tensor]) -> bool:
        kept = self.journal.load(f"{label}-{frames[0]}") if self.journal else None
        if kept is None or not np.array_equal(kept["frames"], frames):
            return False
        for name, values in arrays.items():
            values[frames] = torch.from_numpy(kept[name]).to(values.device)
        self.result.people, self.result.betas = int(kept["people"]), kept.get("betas")
        return True


def _split_batches(indices: np.ndarray, batch_size: int) -> list[np.ndarray]:
    return [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]
