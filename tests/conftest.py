import os
from contextlib import ExitStack, contextmanager
from uuid import uuid4

import environ
import pytest
from django.core.management import call_command
from django.db import connections, transaction
from django.test import override_settings
from hypothesis import settings as hypothesis_settings

from midaz_streaming.outbox import process
from tests import servers, wire
from tests.processes import Processes
from tests.recorder import RecordingBackend, SentEvents

for name in [name for name in os.environ if name.startswith("STREAMING_")]:
    del os.environ[name]

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis_settings.load_profile("seeded")


def pytest_ignore_collect(collection_path):
    """A directory of tests/contrib is collected only under its own settings, which `--ds` names."""
    if collection_path.parent.name == "contrib" and collection_path.is_dir():
        settings_module = f"tests.contrib.{collection_path.name}.settings"
        return settings_module != os.environ["DJANGO_SETTINGS_MODULE"] or None


@contextmanager
def require_programs():
    try:
        yield
    except servers.MissingProgramError as error:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(str(error))


def run_server(server):
    with require_programs(), server:
        yield server


@pytest.fixture(scope="session")
def postgresql():
    yield from run_server(servers.PostgreSQL())


@pytest.fixture(scope="session")
def pgbouncer(postgresql):
    yield from run_server(servers.PgBouncer(postgresql))


@pytest.fixture(scope="session")
def mariadb():
    yield from run_server(servers.MariaDB())


@pytest.fixture(scope="session")
def mysql():
    yield from run_server(servers.MySQL())


@pytest.fixture(scope="session")
def kafka():
    for server in run_server(servers.Kafka()):
        yield server.initialize_producer_ids()


@pytest.fixture(scope="session")
def kafka_cluster():
    for cluster in run_server(servers.KafkaCluster()):
        yield cluster.initialize_producer_ids()


@contextmanager
def use_database(alias, url, **options):
    """Point an alias at another database, for every thread."""
    outer = connections.settings.get(alias) and (connections.settings[alias], connections[alias])
    config = environ.Env.db_url_config(url) | options
    connections.settings[alias] = connections.configure_settings({"default": config})["default"]
    connections[alias] = connections.create_connection(alias)
    try:
        yield
    finally:
        process.close_relays(1)
        connections[alias].close()
        if outer:
            connections.settings[alias], connections[alias] = outer
        else:
            del connections[alias], connections.settings[alias]


@pytest.fixture(scope="session")
def database_urls():
    return {}


@pytest.fixture
def database(request, database_urls, tmp_path_factory, django_db_blocker):
    """An empty database with real commits as `default`: PostgreSQL, unless parametrized."""
    vendor = getattr(request, "param", "postgresql")
    if not (url := database_urls.get(vendor)):
        sqlite = vendor == "sqlite" and f"sqlite:///{tmp_path_factory.mktemp('db')}/db.sqlite3"
        url = sqlite or request.getfixturevalue(vendor).create(f"via_{vendor}")
    with django_db_blocker.unblock(), use_database("default", url):
        if vendor in database_urls:
            clear_tables()
        else:
            call_command("migrate", run_syncdb=True, verbosity=0)
            database_urls[vendor] = url
        yield url


def clear_tables():
    connection = connections["default"]
    kept = ("django_migrations", "django_content_type", "auth_permission")
    with (
        connection.constraint_checks_disabled(),
        transaction.atomic(),
        connection.cursor() as cursor,
    ):
        for table in connection.introspection.table_names():
            if table not in kept:
                cursor.execute(f"DELETE FROM {table}")


@pytest.fixture
def configure():
    """Override settings, several at once, until the test ends."""
    with ExitStack() as stack:
        yield lambda **values: stack.enter_context(override_settings(**values))
        process.close_relays(1)


@pytest.fixture
def sent(database, configure):
    """Streaming is on, with the outbox, and delivers here."""
    RecordingBackend.events.clear()
    RecordingBackend.fault = None
    configure(
        STREAMING_ENABLED=True,
        STREAMING_CLOUDEVENTS_SOURCE="ledger",
        STREAMING_BACKEND="tests.recorder.RecordingBackend",
    )
    return SentEvents()


class Stream:
    """A unique source on the shared broker."""

    def __init__(self, kafka):
        self.source = f"app-{uuid4().hex[:8]}"
        self.topic = f"lerian.streaming.{self.source}"
        self.address = kafka.address
        self.settings = {
            "STREAMING_ENABLED": "true",
            "STREAMING_BACKEND": "kafka",
            "STREAMING_BROKERS": kafka.address,
            "STREAMING_CLOUDEVENTS_SOURCE": self.source,
        }

    def read(self, suffix=""):
        return wire.read_records(self.address, self.topic + suffix)

    def wait_for(self, count, seconds=30):
        return servers.wait_until(
            lambda: len(wire.deduplicate_records(records := self.read())) >= count and records,
            seconds,
        )


@pytest.fixture
def stream(kafka):
    return Stream(kafka)


@pytest.fixture
def kafka_stream(database, stream, configure):
    """This process publishes to Apache Kafka."""
    configure(**stream.settings)
    return stream


@pytest.fixture
def bare_processes():
    """Starts processes with streaming unconfigured."""
    with Processes() as started:
        yield started


@pytest.fixture
def processes(database, stream):
    """Starts processes that share the test's database and source."""
    with Processes(DATABASE_URL=database, **stream.settings) as started:
        yield started
