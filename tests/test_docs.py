"""Every command that the docs show is accepted, and every link and flag in them exists."""

import argparse
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

from cache.builder.cli import BuildSettings
from cache.runtime.flags import get_flags, parse_flags
from trainer import cli
from trainer.config.settings import Settings
from trainer.evaluation.settings import EvaluateSettings
from trainer.inference.settings import SampleSettings
from trainer.play.settings import PlaySettings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TEXT = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)
COMMAND = re.compile(r"^(?:[^\s`]*python|accelerate launch).*? (-m trainer .*|tools/.*)$", re.MULTILINE)
COMMANDS = sorted(set(COMMAND.findall(TEXT)))


def test_the_commands_were_found():
    assert {command.split()[2] for command in COMMANDS if "trainer" in command} >= {"stage1", "stage2", "sample"}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_documented_command_is_accepted(command, monkeypatch):
    words = shlex.split(command, comments=True)
    if words[0] == "-m":
        tool, _ = cli.TOOLS.get(words[2], (None, None))
        assert tool(**parse_flags(tool, words[3:], None, None)) if tool else cli.parse_request(words[2:])
        return

    class Parsed(Exception):
        pass

    def parse_and_stop(parser, args=None):
        parse(parser, args)
        raise Parsed

    parse = argparse.ArgumentParser.parse_args
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    monkeypatch.setattr(sys, "argv", words)
    monkeypatch.syspath_prepend(ROOT / "tools")
    with pytest.raises(Parsed):
        runpy.run_path(str(ROOT / words[0]), run_name="__main__")


@pytest.mark.parametrize(
    ("settings", "pages"),
    [
        (Settings, ["flags"]),
        (SampleSettings, ["sampling"]),
        (PlaySettings, ["play", "sampling"]),
        (EvaluateSettings, ["evaluation", "sampling"]),
        (BuildSettings, ["recordings", "actions"]),
    ],
)
def test_every_flag_is_documented(settings, pages):
    flags = {name for name, each in get_flags(settings).items() if each.parse}
    assert flags <= set(
        re.findall(r"--(\w+)", "".join((ROOT / f"docs/{x}.md").read_text(encoding="utf-8") for x in pages))
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]+)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        assert (page.parent / name).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / name).read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_every_file_that_the_docs_name_exists():
    named = set(re.findall(r"`((?:cache|trainer|stateplay_models|tools|tests)/[\w/.]*)`", TEXT))
    assert len(named) > 20 and [name for name in named if not (ROOT / name).exists()] == []
