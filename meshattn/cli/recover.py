"""`meshattn recover`."""

import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from meshattn.cli.console import (
    BodyFile,
    Device,
    Json,
    Mirror,
    Out,
    Overwrite,
    Units,
    Weights,
    open_network,
    prepare_output,
    show,
)
from meshattn.cli.progress import progress_bar

_JOURNAL_NAME = ".unfinished-recovery"


def recover(
    recording: Annotated[Path, Argument(help="A folder of depth images with intrinsics, or of clouds.")],
    out: Out,
    mirror: Mirror = False,
    mask: Annotated[Path | None, Option(help="An image, black where to ignore; or a folder of them.")] = None,
    background: Annotated[Path | None, Option(help="A frame of the same view with nobody in it.")] = None,
    intrinsics: Annotated[Path | None, Option(help="A calibration file: JSON, YAML or text.")] = None,
    fx: Annotated[float | None, Option(help="The focal length along x, in pixels.")] = None,
    fy: Annotated[float | None, Option(help="The focal length along y, in pixels.")] = None,
    cx: Annotated[float | None, Option(help="The principal point's column.")] = None,
    cy: Annotated[float | None, Option(help="The principal point's row.")] = None,
    width: Annotated[int | None, Option(help="The width of the images that the intrinsics are for.")] = None,
    height: Annotated[
        int | None, Option(help="The height of the images that the intrinsics are for.")
    ] = None,
    depth_scale: Annotated[float | None, Option(help="Depth values per metre; 1000 by default.")] = None,
    units: Units = None,
    fit: Annotated[bool, Option(help="Fit the body after the network.")] = True,
    clothing: Annotated[
        float | None, Option(help="From 0, follow the clothes, to 1, go fully under them.")
    ] = None,
    export: Annotated[list[str] | None, Option(help="Also write ply or obj meshes, csv or bvh.")] = None,
    fps: Annotated[
        float | None, Option(min=0.001, help="The frame rate of numbered frames and of BVH; 30 by default.")
    ] = None,
    smpl: Annotated[Path | None, Option(help="An SMPL model file: give the result on that body.")] = None,
    weights: Weights = None,
    body: BodyFile = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Turn a depth recording into body meshes: body.npz and preview.png.

    If a long run is stopped, repeat the command and it goes on from where it was.

    Example: meshattn recover recording --out result --export csv --export bvh
    """
    import numpy as np

    from meshattn.body import Body
    from meshattn.cli.recover_report import create_report, diagnose_empty_result, format_report
    from meshattn.io.atomic import together
    from meshattn.io.inputs import frames_digest, noting_inputs
    from meshattn.recovery import exports, pipeline
    from meshattn.recovery.fitting import FitSettings
    from meshattn.recovery.journal import Journal
    from meshattn.recovery.preview import save_preview
    from meshattn.recovery.recording import Recording
    from meshattn.recovery.timeline import compute_frame_interval, compute_sample_times
    from meshattn.recovery.units import InMetres
    from meshattn.recovery.weights import SHIPPED_WEIGHTS

    if not fit and (smpl or "bvh" in (export or ())):
        raise ValueError("--smpl and --export bvh need the fitted body's parameters; leave out --no-fit")
    clouds = Recording(
        recording,
        mask,
        intrinsics,
        fx=fx,
        fy=fy,
        cx=cx,
        cy=cy,
        width=width,
        height=height,
        depth_scale=depth_scale,
        fps=fps,
    )
    mirror, frame_rate = mirror or clouds.is_mirrored, fps or 1 / compute_frame_interval(clouds.timestamps)
    if "bvh" in (export or ()):
        compute_sample_times(clouds.timestamps, frame_rate)  # raises now if the gaps are too long to fill
    written = ["body.npz", "preview.png", *map(exports.file_name, export or ())]
    if clouds.files[0].parent.resolve() in {out.resolve(), *((out / name).resolve() for name in written)}:
        raise ValueError(
            f"the results would be written among the frames in {clouds.files[0].parent}; change --out"
        )
    prepare_output(out, written, overwrite)
    network, smpl_body = open_network(weights, body, device), None if smpl is None else Body.load(smpl)
    others = filter(None, (background, weights or SHIPPED_WEIGHTS, body))
    settings = clouds.intrinsics, fps, fit, mirror, units, clothing
    journal = Journal(out / _JOURNAL_NAME, [*clouds.files, *(clouds.masks or ()), *others], settings)
    started = time.perf_counter()
    with progress_bar("Recovering") as progress:
        result = pipeline.recover(
            clouds,
            fit=fit,
            background=None if background is None else clouds.read(background),
            mirror=mirror,
            units=units,
            clothing=FitSettings.clothing if clothing is None else clothing,
            weights=network,
            device=network.body.template.device,
            progress=progress,
            journal=journal,
        )
    in_metres = InMetres(clouds.units(units), mirror)
    if not result.valid.any():
        journal.discard()
        cause = diagnose_empty_result(clouds, in_metres, background is not None)
        raise ValueError(
            f"nobody was found in the {len(clouds)} frames of {recording}, so nothing was written: {cause}"
        )
    if journal.has_resumed:  # frames restored from the journal were not read, so their errors are unknown
        for frame in np.flatnonzero(~result.valid).tolist():
            clouds.read_frame(frame)
    if smpl_body is not None:
        result.vertices = result.vertices[:0].copy()  # to make room for the other body's
        with progress_bar("Converting") as progress:
            result = exports.on_other_body(result, network.body.cpu(), smpl_body, progress)
    report = create_report(clouds, result, mirror, time.perf_counter() - started)

    noted = {"recording": frames_digest(clouds.files), "units": units, "mirror": mirror, "fps": frame_rate}
    camera = clouds.intrinsics and clouds.intrinsics.to_keywords()
    with together(out):
        with noting_inputs(out / "body.npz", {"recording": recording}, camera=camera, **noted):
            result.save(out / "body.npz")
        save_preview(out / "preview.png", result, lambda frame: in_metres(clouds[frame], f"frame {frame}"))
        for kind in dict.fromkeys(export or ()):
            with progress_bar(f"Writing {kind}") as progress:
                exports.export(kind, result, smpl_body or network.body.cpu(), out, frame_rate, progress)
    journal.discard()
    show(report, format_report(report, journal.has_resumed, out), as_json)
