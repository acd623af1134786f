"""What becomes of a command line in the manual: it is run, cut short if need be, or excused and parsed."""

import ast
import re
import subprocess

import typer

from bench.__main__ import _parser as bench_parser
from meshattn.cli.app import app
from tests.docs.pages import ROOT

DEMO = ["meshattn", "demo", "--out", "demo"]
# Each replaces the manual's value in every command that has the option.
LIMITS = {"--steps": 1, "--batch": 2, "--pool": 2, "--seeds": 1, "--test-scans": 2, "--pairs": 1}


def parse(words):
    """The subcommand, once the real command line has accepted its arguments."""
    command, arguments = typer.main.get_command(app), words[1:]
    while hasattr(command, "commands"):
        command = command.commands[arguments.pop(0)]
    command.make_context(command.name, arguments)
    return command


def _check_extras(words):
    extras = re.fullmatch(r"\.(?:\[(.+)\])?", words[-1])[1]
    for extra in extras.split(",") if extras else ():
        assert f"\n{extra} = [" in (ROOT / "pyproject.toml").read_text(), f"there is no extra {extra}"


def _check_make(words):
    subprocess.run([*words, "--dry-run"], cwd=ROOT, check=True, capture_output=True)


def _check_bake(words):
    # Importing the script would need its extra.
    script = ast.parse((ROOT / "tools/bake_body/__main__.py").read_text())
    (main,) = (node for node in script.body if getattr(node, "name", None) == "main")
    options = {"--" + argument.arg.replace("_", "-") for argument in main.args.args}
    assert {word for word in words if word.startswith("--")} <= options


# The only lines that are not run: how each starts, why, and what checks it instead.
EXCUSES = [
    ("pip install ", "needs the network", _check_extras),
    ("make ", "builds an environment", _check_make),
    ("python -m bench", "takes minutes", lambda words: bench_parser().parse_args(words[3:])),
    ("python -m tools.bake_body", "needs the extra bake", _check_bake),
    ("meshattn view ", "serves until it is stopped", parse),
    (r"meshattn evaluate matching \w", "needs someone else's data set", parse),
]


def excuse(words):
    """The reason not to run a line and its check, or None."""
    return next((rest for start, *rest in EXCUSES if re.match(start, " ".join(words))), None)


def shortened(words):
    """The arguments of a line's meshattn call, for one process and a step or two, without compiling."""
    assert words[0] in ("meshattn", "torchrun"), f"{words} can neither be run nor is it in EXCUSES"
    call = words[words.index("meshattn") :]
    options = {option for parameter in parse(call).params for option in parameter.opts}
    limits = LIMITS | ({"--steps": 2} if "--resume" in call else {})
    if call[1] == "evaluate":
        limits["--scans"] = 2  # in training it is a folder
    cuts = [f"{option}={value}" for option, value in limits.items() if option in options]
    return [word for word in call[1:] if word != "--compile"] + cuts
