import getpass
import signal

import psycopg
import pymysql

from tests.servers.base import CACHE, MissingProgramError, Server, find_program


class PostgreSQL(Server):
    stop_signal = signal.SIGQUIT  # No checkpoint: the next start is a crash recovery.

    def url(self, name):
        return f"postgres://postgres@127.0.0.1:{self.port}/{name}"

    def initialize_directory(self):
        self.run_program(
            find_program("initdb", "postgresql"),
            "-D",
            "data",
            "-U",
            "postgres",
            "-A",
            "trust",
            "-E",
            "UTF8",
            "--no-locale",
            "--no-sync",
        )

    def build_command(self):
        options = [
            "listen_addresses=127.0.0.1",
            "unix_socket_directories=",
            "shared_buffers=512MB",
            "max_wal_size=4GB",
        ]
        return [
            find_program("postgres", "postgresql"),
            "-D",
            "data",
            "-p",
            str(self.port),
            *(f"--{option}" for option in options),
        ]

    def is_ready(self):
        try:
            psycopg.connect(self.url("postgres")).close()
        except psycopg.OperationalError:
            return False
        return True

    def create(self, name, template="template0", encoding="UTF8"):
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")
            connection.execute(f"CREATE DATABASE {name} TEMPLATE {template} ENCODING {encoding}")
        return self.url(name)


class PgBouncer(Server):
    def __init__(self, postgresql):
        super().__init__()
        self.postgresql = postgresql

    def initialize_directory(self):
        (self.directory / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.postgresql.port} user=postgres\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\nserver_round_robin = 1\n"
        )

    def build_command(self):
        return [find_program("pgbouncer", "pgbouncer"), "pgbouncer.ini"]

    def create(self, name):
        self.postgresql.create(name)
        return f"postgres://postgres@127.0.0.1:{self.port}/{name}"


class MySQL(Server):
    """conda-forge's build, because Debian's `mysqld` is MariaDB."""

    user = None  # `nobody` could not reach the cache, and this server can run as root.
    prefix = CACHE / "mysql"

    def build_options(self):
        if not (mysqld := self.prefix / "bin" / "mysqld").exists():
            raise MissingProgramError(
                f"MySQL was not found: micromamba create -p {self.prefix} "
                "-c conda-forge mysql-server"
            )
        return [
            mysqld,
            "--no-defaults",
            f"--user={getpass.getuser()}",
            "--skip-log-bin",
            "--performance-schema=OFF",
            "--loose-mysqlx=OFF",
        ]

    def initialize_directory(self):
        self.run_program(
            *self.build_options(),
            f"--datadir={self.directory}/data",
            f"--tmpdir={self.directory}",
            "--initialize-insecure",
        )

    def build_command(self):
        return [
            *self.build_options(),
            f"--datadir={self.directory}/data",
            f"--socket={self.directory}/socket",
            f"--tmpdir={self.directory}",
            "--bind-address=127.0.0.1",
            f"--port={self.port}",
        ]

    def create(self, name, encoding="utf8mb4"):
        with (
            pymysql.connect(unix_socket=f"{self.directory}/socket", user="root") as connection,
            connection.cursor() as cursor,
        ):
            cursor.execute(f"DROP DATABASE IF EXISTS {name}")
            cursor.execute(f"CREATE DATABASE {name} CHARACTER SET {encoding}")
        return f"mysql://root@127.0.0.1:{self.port}/{name}"

    def is_ready(self):
        return super().is_ready() and (self.directory / "socket").exists()


class MariaDB(MySQL):
    user = Server.user

    def build_options(self):
        return [find_program("mariadbd", "mariadb-server"), "--no-defaults"]

    def initialize_directory(self):
        install = find_program("mariadb-install-db", "mariadb-server")
        self.run_program(
            install,
            "--no-defaults",
            f"--datadir={self.directory}/data",
            "--auth-root-authentication-method=normal",
            "--skip-test-db",
            f"--tmpdir={self.directory}",
        )
