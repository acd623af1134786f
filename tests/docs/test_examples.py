"""Runs the manual as a reader would: each page from top to bottom, in a folder with the demo's output."""

import json
import shlex
import shutil

import pytest
from typer.testing import CliRunner

from meshattn.cli.app import app
from tests.docs import stand_ins
from tests.docs.pages import PAGES, blocks, commands
from tests.docs.shell import DEMO, excuse, shortened

EXCUSED = [
    pytest.param(words, id=f"{page.stem}: {shlex.join(words)} ({excuse(words)[0]})")
    for page in PAGES
    for language, text, _ in blocks(page)
    for words in commands(language, text)
    if excuse(words)
]


def run(words):
    result = CliRunner().invoke(app, shortened(words), catch_exceptions=False)
    assert result.exit_code == 0, f"{shlex.join(words)}\n{result.output}"
    if "--json" in words:
        assert json.loads(result.stdout)


@pytest.fixture(scope="module")
def readers_folder(tmp_path_factory, body):
    folder = tmp_path_factory.mktemp("reader")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        run(DEMO)
    stand_ins.add_files(folder, body)
    return folder


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.stem)
def test_page_runs(page, readers_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(readers_folder, tmp_path / "reader"))
    variables = stand_ins.variables()
    for language, text, line in blocks(page):
        assert language in ("python", "sh", "json", "text"), f"line {line}: nothing runs {language!r} blocks"
        if language == "python":
            # The blank lines give a traceback the page's line numbers.
            exec(compile("\n" * line + text, page, "exec"), variables)
        elif language == "json":
            json.loads(text)
        for words in commands(language, text):
            if words != DEMO and not excuse(words):
                run(words)


@pytest.mark.parametrize("words", EXCUSED)
def test_excused_line_parses(words):
    _, check = excuse(words)
    check(words)
