"""Follows docs/tutorial.md block by block, in a new project."""

import re
import shlex
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from tests import wire
from tests.manual import read_blocks
from tests.processes import ROOT

PROGRAMS = {"python": [sys.executable], "django-admin": [sys.executable, "-m", "django"]}


class TutorialRunner:
    """Does what each block says. A block that it can't follow fails the test."""

    def __init__(self, directory, env):
        self.directory, self.env = directory, env
        self.output = ""

    def run_python_block(self, code):
        match code.partition("\n")[0].split():
            case ["#", "Write", name]:
                (self.directory / name).write_text(code)
            case ["#", "Add", "to", name]:
                (self.directory / name).write_text((self.directory / name).read_text() + code)
            case ["#", "Run", "in", *command]:
                self.run_command([*command, "--command", code])
            case _:
                pytest.fail(f"The first line must say where this code goes:\n{code}")

    def run_shell_block(self, lines):
        for line in lines.splitlines():
            arguments = shlex.split(line, comments=True)
            if arguments[0] == "export":
                self.env |= dict(word.split("=", 1) for word in arguments[1:])
            else:
                self.run_command(arguments, code=1 if line.endswith("# Exits 1.") else 0)

    def check_output_block(self, expected_output):
        """The last command printed these whole lines. A line of only … stands for any number."""
        pattern = "".join(
            r"(?:.*\n)*" if line.strip() == "…" else re.escape(line).replace("…", ".*") + r"\n"
            for line in expected_output.splitlines()
        )
        assert re.search(f"^{pattern}", self.output, re.MULTILINE), (
            f"{expected_output}\n{self.output}"
        )

    def run_command(self, arguments, code=0):
        result = subprocess.run(
            [*PROGRAMS[arguments[0]], *arguments[1:]],
            cwd=self.directory,
            env=self.env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=60,
        )
        self.output = result.stdout
        assert result.returncode == code, f"{shlex.join(arguments)}\n{self.output}"


@pytest.mark.slow
def test_tutorial_blocks_give_the_documented_output(kafka, bare_processes, tmp_path):
    page = (ROOT / "docs" / "tutorial.md").read_text()
    # Only this test's own broker may be reached.
    assert re.findall(r"BROKERS\W+(\S+)", page) == ["localhost:9092"]
    env = {
        name: value
        for name, value in bare_processes.env.items()
        if name != "DJANGO_SETTINGS_MODULE"
    }
    runner = TutorialRunner(tmp_path, env)
    block_runners = {
        "python": runner.run_python_block,
        "sh": runner.run_shell_block,
        "text": runner.check_output_block,
    }

    for language, block in read_blocks("tutorial.md"):
        block_runners[language](block.replace("localhost:9092", kafka.address))

    records = wire.read_records(kafka.address, "lerian.streaming.shop")
    summaries = [(*record.summary, len(record.data["operations"])) for record in records]
    assert summaries == [
        ("posted", "4", 2),
        ("committed", "3", 2),
        ("posted", "1", 2),
        ("posted", "2", 2),
        ("canceled", "4", 2),
    ]
    with closing(sqlite3.connect(tmp_path / "db.sqlite3")) as database:
        entries = database.execute("SELECT payment, amount FROM reports_entry").fetchall()
    assert sorted(entries) == [("1", 10), ("2", 25.5), ("3", 7)]
