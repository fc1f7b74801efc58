"""PostgreSQL servers that start from a base backup of another."""

import shutil
from contextlib import contextmanager

from tests.servers import PostgreSQL
from tests.servers.base import find_program


def take_base_backup(server, into, *options):
    into.run_program(
        find_program("pg_basebackup", "postgresql"),
        *("--host=127.0.0.1", f"--port={server.port}", "--username=postgres"),
        *("--checkpoint=fast", "--no-sync", "--no-manifest", *options),
    )


class Standby(PostgreSQL):
    """A read-only streaming replica."""

    def __init__(self, primary):
        super().__init__()
        self.primary = primary

    def initialize_directory(self):
        take_base_backup(self.primary, self, "--pgdata=data", "--write-recovery-conf")


class Abandoned(PostgreSQL):
    """The files that a restore replaced, on a port that no client knows."""

    def __init__(self, data):
        super().__init__()
        self.data = data

    def initialize_directory(self):
        self.data.rename(self.directory / "data")


class Restorable(PostgreSQL):
    def back_up(self):
        shutil.rmtree(self.directory / "backup", ignore_errors=True)
        take_base_backup(self, self, "--pgdata=backup")

    @contextmanager
    def restoring(self):
        """Crash, and come back as the backup. Meanwhile, give a server with what is being lost."""
        self.stop()
        with Abandoned(self.directory / "data") as abandoned:
            yield abandoned
        (self.directory / "backup").rename(self.directory / "data")
        self.start()
