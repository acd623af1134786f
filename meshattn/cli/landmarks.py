"""`meshattn landmarks`."""

import errno
import hashlib
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from meshattn.cli.console import (
    Corrections,
    Device,
    Json,
    Out,
    Overwrite,
    VotingWeights,
    describe,
    prepare_output,
    show,
)
from meshattn.cli.devices import select_device
from meshattn.cli.progress import progress_bar
from meshattn.cli.ranks import meeting, own_rank
from meshattn.io.atomic import prepare_folder, together
from meshattn.io.inputs import compute_file_digest, noting_inputs, read_note

if TYPE_CHECKING:
    from meshattn.matching.registration import Registrar

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
OptionDigests = dict[str, str | None]  # by option name: the digest of its file, or None for the default


def landmarks(
    scans: Annotated[list[Path], Argument(help="Meshes of one person each, or folders of them.")],
    out: Out,
    known: Corrections = None,
    resume: Annotated[
        bool, Option("--resume", help="Skip the scans whose results in --out came from the same inputs.")
    ] = False,
    voting_weights: VotingWeights = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Find CAESAR's 73 landmarks on each scan: STEM.csv and STEM.png.

    A bad file does not stop the rest. Under torchrun, the ranks share the scans out.

    Example: meshattn landmarks scans/*.ply --out landmarks
    """
    from meshattn.matching.registration import Registrar

    stems = _result_stems(scans)
    if known and len(stems) > 1:
        raise ValueError(f"--known corrects one scan, but {len(stems)} were given")
    if known and known.resolve() in {(out / f"{stem}.csv").resolve() for stem in stems.values()}:
        raise ValueError(f"the result would replace {known}; choose another --out")
    prepare_folder(out)  # so that a scan whose files were being moved in counts as done
    rank, ranks = own_rank()
    tables = {path: out / f"{stem}.csv" for path, stem in list(stems.items())[rank::ranks]}
    option_digests = {
        option: compute_file_digest(path) if path else None
        for option, path in (("--known", known), ("--voting-weights", voting_weights))
    }
    jobs, conflicts = _plan_resume(tables, option_digests, overwrite) if resume else (tables, {})
    names = [] if resume else [file.name for table in jobs.values() for file in _get_output_paths(table)]
    with meeting() as exchange:
        prepare_output(out, chain(*exchange(names)), overwrite, "--resume or --overwrite")
        register = Registrar(voting_weights, select_device(device))
        attempt_count = len(jobs) + len(conflicts)
        # A barrier: no rank writes until all have checked the output directory.
        counts = exchange((attempt_count, len(tables) - attempt_count))
        rank_report = _run_batch(jobs, partial(_locate, register, known, option_digests))
        rank_report["failed"] |= conflicts
        # torchrun kills all ranks when one fails, so each waits here for the others to finish.
        reports = exchange(rank_report)
    if rank > 0 and len(reports) > 1:
        return
    report = {kind: dict(chain(*(part[kind].items() for part in reports))) for kind in reports[0]}
    tried, skipped = map(sum, zip(*counts, strict=True))
    lines = [f"Wrote landmarks and a picture for {len(report['written'])} of {tried} scans to {out}."]
    if skipped:
        lines.append(f"Skipped {skipped} with results there already.")
    lines += [f"Review {path}: {reason}." for path, reason in report["review"].items()]
    show(report, lines, as_json)
    if report["failed"]:
        sys.exit("\n".join(f"meshattn: {message}" for message in report["failed"].values()))


def _get_output_paths(table: Path) -> tuple[Path, Path]:
    return table, table.with_suffix(".png")


def _plan_resume(
    tables: dict[Path, Path], option_digests: OptionDigests, overwrite: bool
) -> tuple[dict[Path, Path], dict[str, str]]:
    """Return the entries of `tables` to process, and an error message for each scan that is blocked."""
    jobs, conflicts = {}, {}
    for scan_path, table in tables.items():
        try:
            conflict = _find_conflict(scan_path, table, option_digests)
        except (OSError, ValueError) as error:
            conflict = f"{table} already exists and cannot be verified: {describe(error)}"
        if conflict and not overwrite:
            conflicts[str(scan_path)] = f"{conflict}; choose another --out, or add --overwrite to replace it"
        elif conflict or not all(map(Path.exists, _get_output_paths(table))):
            jobs[scan_path] = table
    return jobs, conflicts


def _find_conflict(scan_path: Path, table: Path, option_digests: OptionDigests) -> str | None:
    """Return why the existing output files are not the result for these inputs, or None if they are."""
    from meshattn.matching.scan import Scan

    existing_paths = list(filter(Path.exists, _get_output_paths(table)))
    if not existing_paths:
        return None
    note, prefix = read_note(table), f"{existing_paths[0]} already exists and"
    if "scan" not in note.facts:
        return f"{prefix} has no record of being written by `meshattn landmarks`"
    for path in existing_paths:
        digest = compute_file_digest(path)
        if note.facts.get("output_digests", {}).get(path.suffix, digest) != digest:
            return f"{path} already exists and was modified after `meshattn landmarks` wrote it"
    # The geometry digest requires parsing the scan, so it is computed only if the file digest differs.
    is_same_file = note.facts.get("scan_file_digest") == compute_file_digest(scan_path)
    if not is_same_file and note.facts["scan"] != Scan.open(scan_path).digest:
        return f"{prefix} was computed from other geometry than {scan_path} contains"
    for option, option_digest in option_digests.items():
        if note.facts.get("option_digests", {}).get(option) != option_digest:
            return f"{prefix} was computed with a different {option}"
    return None


def _run_batch(jobs: dict[Path, Path], work: Callable[[Path, Path], str | None]) -> dict[str, dict[str, str]]:
    written, review, failed = {}, {}, {}
    with progress_bar("Locating") as progress:
        progress(0)
        for done, (path, table) in enumerate(jobs.items(), 1):
            try:
                if reason := work(path, table):
                    review[str(path)] = reason
                written[str(path)] = str(table)
            except Exception as error:  # whatever one scan does, such as exhaust memory, the rest go on
                message = describe(error) or type(error).__name__
                if isinstance(error, OSError) and error.errno in _DISK_FULL:
                    failed[str(path)] = f"{message}; make room, and add --resume"
                    break
                failed[str(path)] = message if path.name in message else f"{path}: {message}"
            progress(done / len(jobs))
    return {"written": written, "review": review, "failed": failed}


def _locate(
    register: "Registrar", known: Path | None, option_digests: OptionDigests, path: Path, table: Path
) -> str | None:
    """Writes one scan's results, and returns why it needs a review."""
    from meshattn.matching.locating import locate_with
    from meshattn.matching.pictures import save_landmark_picture
    from meshattn.matching.scan import Scan

    scan_file_digest, scan = compute_file_digest(path), Scan.open(path)
    found = locate_with(register, scan, known)
    record_inputs = partial(
        noting_inputs,
        table,
        {"scan": path},
        scan=scan.digest,
        scan_file_digest=scan_file_digest,
        option_digests=option_digests,
        frame=found.frame.tolist(),
    )
    with together(table.parent):
        shown = found.names, found.positions, found.confidence, found.frame
        save_landmark_picture(table.with_suffix(".png"), scan, *shown, warning=found.review)
        with record_inputs():
            found.save(table)
    # The outputs are readable only after the transaction, so their digests take a second write.
    digests = {output.suffix: compute_file_digest(output) for output in _get_output_paths(table)}
    with record_inputs(output_digests=digests):
        pass
    return found.review


def _result_stems(arguments: list[Path]) -> dict[Path, str]:
    """Each scan's name for its results. Scans that share a stem add a digest of where they are."""
    from meshattn.io.folders import format_stem
    from meshattn.io.meshes import mesh_files

    paths = {
        path.resolve(): path
        for argument in arguments
        for path in (mesh_files(argument) if argument.is_dir() else [argument])
    }
    stems = {path: format_stem(path) for path in paths.values()}
    uses = Counter(stem.casefold() for stem in stems.values())
    return {
        path: stem
        if uses[stem.casefold()] == 1
        else f"{stem}-{hashlib.sha256(bytes(path.resolve())).hexdigest()[:8]}"
        for path, stem in stems.items()
    }
