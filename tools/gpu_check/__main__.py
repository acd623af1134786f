"""Build for this machine's GPU, run the op tests there and under compute-sanitizer, then the benchmarks."""

import argparse
import json
import os
import sys
from dataclasses import asdict
from pathlib import Path

from tools.gpu_check.plan import STAGE_NAMES, plan_stages
from tools.gpu_check.stages import PASSED, Outcome, Stage, run_together


def run(groups: list[tuple[float, list[Stage]]], out: Path) -> bool:
    """Run every group, whatever became of those before it."""
    out.mkdir(parents=True, exist_ok=True)
    # An earlier run's files must not pass for this one's.
    for name in {name for _, group in groups for stage in group for name in (stage.log, *stage.outputs)}:
        (out / name).unlink(missing_ok=True)
    outcomes: list[Outcome] = []
    for seconds, stages in groups:
        for outcome in run_together(stages, seconds, out):
            outcomes.append(outcome)
            columns = f"{outcome.name:30}{outcome.status:12}{outcome.seconds:6.0f} s  {outcome.log:15}"
            print(columns + outcome.detail, flush=True)
        (out / "summary.json").write_text(json.dumps(list(map(asdict, outcomes)), indent=1) + "\n")
    print(f"Logs and results are in {out}.")
    return all(outcome.status == PASSED for outcome in outcomes)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.gpu_check", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/gpu-check"), help="default: %(default)s")
    parser.add_argument("--time-scale", type=float, default=1, help="multiplies every time limit")
    parser.add_argument("--stage", nargs="+", choices=STAGE_NAMES, default=STAGE_NAMES, help="default: all")
    parser.add_argument(
        "--shards", type=int, default=max(1, (os.cpu_count() or 1) // 3), help="processes for each test stage"
    )
    arguments = parser.parse_args()
    if arguments.shards < 1:
        parser.error(f"--shards must be 1 or more, got {arguments.shards}")
    if not arguments.time_scale > 0:
        parser.error(f"--time-scale must be positive, got {arguments.time_scale}")
    plan = plan_stages(arguments.stage, arguments.out, arguments.shards)
    groups = [(seconds * arguments.time_scale, stages) for seconds, stages in plan]
    return 0 if run(groups, arguments.out) else 1


if __name__ == "__main__":
    sys.exit(main())
