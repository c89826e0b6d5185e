"""Every `ovdu` command line in the README, the manual and the changelog parses."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from ovdu.cli.app import app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
COMMANDS = typer.main.get_command(app).commands
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def command_lines(markdown):
    """The arguments of each call in a shell block, including one that is quoted for `sbatch --wrap`."""
    shell = "".join(code for language, code in FENCED.findall(markdown) if language in ("sh", "bash"))
    for line in shell.replace("\\\n", "").splitlines():
        words = shlex.split(line.partition(" > ")[0], comments=True)
        for call in (words, *(shlex.split(word) for word in words if word.startswith("ovdu "))):
            if call[:1] == ["ovdu"]:
                yield call[1:]


def parse(name, *arguments):
    COMMANDS[name].make_context(name, list(arguments))


@pytest.mark.parametrize(
    "arguments", [line for page in PAGES for line in command_lines(page.read_text("utf-8"))], ids=" ".join
)
def test_a_command_line_parses(arguments):
    parse(*arguments)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_command_inside_a_sentence_has_its_flags(page):
    """Such a command may leave out arguments that are required, so it cannot be parsed whole."""
    prose = FENCED.sub("", page.read_text("utf-8"))
    for name, rest in re.findall(r"`ovdu ([a-z]+)([^`]*)`", prose):
        flags = {flag for param in COMMANDS[name].params for flag in param.opts}
        assert set(re.findall(r"--[a-z-]+", rest)) <= flags


def test_a_wrong_flag_is_found():
    page = "```sh\nsbatch --wrap 'ovdu cache'\novdu cache \\\n  --empty  # a comment\n```\n"
    right, wrong = command_lines(page)
    parse(*right)
    with pytest.raises(Exception, match="No such option"):
        parse(*wrong)
