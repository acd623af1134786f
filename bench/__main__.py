"""Time meshattn's ops beside their rivals, after checking that all give the same answer."""

import argparse
import shlex
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import torch

from bench import page, report, runner
from bench.contest import Options
from bench.results import GROUPS, MAIN, Results
from bench.suite import CASES
from bench.workload import Case

_SECONDS, _QUICK_SECONDS = 0.25, 0.05


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add(
        "--op",
        nargs="+",
        choices=CASES,
        default=list(CASES),
        metavar="OP",
        help=f"any of: {', '.join(CASES)}",
    )
    add("--group", nargs="+", choices=GROUPS, metavar="GROUP", help=f"any of: {', '.join(GROUPS)}")
    add("--size", default="", metavar="TEXT", help="only the rows whose size has this text")
    add("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--threads", type=int, default=torch.get_num_threads(), help="default: %(default)s")
    add("--quick", action="store_true", help="one main size per op, fewer samples, and no torch.compile")
    add("--variants", action="store_true", help="also run each of meshattn's algorithms, forced")
    add("--check-only", action="store_true", help="check agreement and fill the compile cache; write nothing")
    add(
        "--out",
        type=Path,
        default=Path("out/bench"),
        help="folder for DEVICE.json, .md and .png (%(default)s)",
    )
    add("--keep", action="store_true", help="keep the rows in OUT/DEVICE.json that this run does not replace")
    add("--stored", type=Path, metavar="JSON", help="report these results in place of a new run")
    add("--update", type=Path, metavar="DOCUMENT", help="replace the marked table in this Markdown file")
    return parser


def _starting_results(arguments: argparse.Namespace, command: str) -> Results:
    torch.set_num_threads(arguments.threads)
    results = Results.start(command, torch.device(arguments.device))
    if arguments.keep:
        return Results.load(arguments.out / f"{arguments.device}.json").continued_by(results)
    return results


def _chosen_cases(arguments: argparse.Namespace) -> list[tuple[str, Case]]:
    """Group by group, so that a run cut short has the rows that matter most."""
    chosen = [
        (op, case)
        for group in arguments.group or ([MAIN] if arguments.quick else GROUPS)
        for op in arguments.op
        for case in [
            case
            for case in CASES[op]
            if case.group == group and arguments.size in case.label and runner.can_run(case, arguments.device)
        ][: 1 if arguments.quick else None]
    ]
    if not chosen:
        raise ValueError(f"no row on {arguments.device} has that --op, --group and --size")
    return chosen


def _run(cases: Sequence[tuple[str, Case]], results: Results, arguments: argparse.Namespace) -> None:
    seconds = None if arguments.check_only else _QUICK_SECONDS if arguments.quick else _SECONDS
    options = Options(
        torch.device(arguments.device), seconds, compile=not arguments.quick, variants=arguments.variants
    )
    print(report.terminal_heading(results), flush=True)
    for row in runner.run(cases, options):
        results.put(row)
        print(report.terminal_row(row), flush=True)
        if not arguments.check_only:  # after every row, so that a run cut short loses nothing
            results.save(arguments.out / f"{results.device}.json")


def _publish(results: Results, folder: Path, document: Path | None) -> None:
    (folder / f"{results.device}.md").write_text(page.markdown(results))
    if document:
        page.update(document, results)
    if find_spec("matplotlib"):
        from bench import plot

        plot.save(results, folder / f"{results.device}.png")
    else:
        print("No plot: matplotlib is not installed.")
    print(f"\nResults are in {folder}. MB is peak memory beyond the inputs; n/m means not measured.")


def main(argv: Sequence[str]) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.threads < 1:
        parser.error(f"--threads must be 1 or more, got {arguments.threads}")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch sees none")
    try:
        stored = Results.load(arguments.stored) if arguments.stored else None
        if arguments.update:
            page.around_table(arguments.update, stored.device if stored else arguments.device)
        results = stored or _starting_results(arguments, shlex.join(["python", "-m", "bench", *argv]))
        cases = [] if stored else _chosen_cases(arguments)
        if not arguments.check_only:
            arguments.out.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    if stored:
        print(report.terminal_heading(stored), *map(report.terminal_row, stored.rows), sep="\n")
    else:
        _run(cases, results, arguments)
    print("", *report.describe_missing_baselines(results.rows), sep="\n")
    if not arguments.check_only:
        _publish(results, arguments.out, arguments.update)
    wrong = [row for row in results.rows if not row.is_correct]
    for row in wrong:
        print(f"meshattn failed or disagreed: {row.op}, {row.size}, {row.passes}", file=sys.stderr)
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
