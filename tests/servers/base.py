import fcntl
import hashlib
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from glob import glob
from pathlib import Path
from random import SystemRandom

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "midaz-streaming"


class MissingProgramError(Exception):
    """A program is not installed; the message says what to install."""


def find_program(name, package):
    directories = [
        *sorted(glob("/usr/lib/postgresql/*/bin"), reverse=True),
        os.environ["PATH"],
        "/usr/sbin",
    ]
    if path := shutil.which(name, path=os.pathsep.join(directories)):
        return path
    raise MissingProgramError(f"{name} was not found: install {package}")


def fetch_jars(name, pom):
    """Return the class path of the dependencies of `pom`, fetched once for each version of it."""
    directory = CACHE / f"{name}-{hashlib.sha256(pom.read_bytes()).hexdigest()[:12]}"
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Several test processes may start at once.
        if not (directory / "complete").exists():
            maven = [find_program("mvn", "maven"), "-q", "-B", "-f", pom]
            goal = ["dependency:copy-dependencies", f"-DoutputDirectory={directory}"]
            subprocess.run([*maven, *goal], check=True, stdout=2)
            (directory / "complete").touch()
    return f"{directory}/*"


_allocated_ports = set()


def find_free_port():
    """Return a port below the ephemeral range, so that no outgoing connection can take it."""
    while True:
        port = SystemRandom().randrange(10_000, 32_000)
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            if port not in _allocated_ports:
                _allocated_ports.add(port)
                return port


def wait_until(condition, seconds=30, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"Still not true after {seconds} s: {condition}")
        time.sleep(pause)
    return result


class Server:
    """A process with its own directory, both removed when the `with` block ends."""

    # Database servers refuse to run as root.
    user = "nobody" if os.geteuid() == 0 else None
    stop_signal = signal.SIGKILL

    def __init__(self):
        self.port = find_free_port()
        self.process = None

    def __enter__(self):
        self.directory = Path(tempfile.mkdtemp(prefix="midaz-streaming-"))
        try:
            if self.user:
                shutil.chown(self.directory, self.user)
            self.initialize_directory()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.directory)

    def initialize_directory(self):
        pass

    def run_program(self, *command):
        result = subprocess.run(
            command, user=self.user, cwd=self.directory, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr

    def start(self):
        log = self.directory / "server.log"
        with log.open("a") as output:
            self.process = subprocess.Popen(
                self.build_command(),
                user=self.user,
                cwd=self.directory,
                stdout=output,
                stderr=output,
            )
        wait_until(lambda: self.process.poll() is not None or self.is_ready(), 90)
        assert self.process.poll() is None, log.read_text()[-3000:]

    def is_ready(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def stop(self):
        if self.process is not None:
            self.process.send_signal(self.stop_signal)
            self.process.wait()
            self.process = None

    def restart(self):
        self.stop()
        self.start()

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)
