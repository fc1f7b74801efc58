"""Child processes of the test project, which are killed when the test ends."""

import os
import signal
import subprocess
import sys
import tempfile
import textwrap
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PRELUDE = """\
import django; django.setup()
from django.db import transaction
from midaz_streaming import flush, publish, tenant
from testproject.ledger import services
from testproject.ledger.models import Transaction
"""


class Process(subprocess.Popen):
    def __init__(self, arguments, env):
        self.log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        super().__init__(
            [sys.executable, *map(str, arguments)],
            env=env,
            cwd=ROOT,
            stdout=self.log,
            stderr=self.log,
            start_new_session=True,
        )

    @property
    def output(self):
        return os.pread(self.log.fileno(), 1 << 26, 0).decode()

    def wait_for_exit(self, code=0, seconds=90):
        assert self.wait(seconds) == code, self.output
        return self.output

    def stop(self):
        self.terminate()
        return self.wait_for_exit(seconds=20)


class Processes:
    def __init__(self, **env):
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("STREAMING_", "AWS_", "OTEL_"))
        }
        self.env = (
            inherited
            | {
                "DJANGO_SETTINGS_MODULE": "tests.settings",
                "PYTHONUNBUFFERED": "1",
                "PYTHONPATH": str(ROOT),
            }
            | env
        )
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._started:
            if process.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            process.log.close()

    def start_python(self, *arguments, **env):
        self._started.append(
            Process(arguments, self.env | {name: str(value) for name, value in env.items()})
        )
        return self._started[-1]

    def start_command(self, *arguments, **env):
        return self.start_python("-m", "django", *arguments, **env)

    def start_script(self, code, **env):
        return self.start_python("-c", PRELUDE + textwrap.dedent(code), **env)
