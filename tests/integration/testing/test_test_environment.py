"""A project runs its own tests with the `.env` of production, and no event reaches the broker."""

import socket

import pytest

from tests.processes import Processes
from tests.support import parametrize_databases

pytestmark = pytest.mark.slow
SUITE = "tests.integration.testing.suite"


def build_django_command(*modules):
    return "-m", "django", "test", "--noinput", *(f"{SUITE}.{module}" for module in modules)


def build_parallel_django_command(*modules):
    return *build_django_command(*modules), "--parallel=2"


def build_pytest_command(*modules):
    options = "--noconftest", "-pno:cacheprovider", "-s", "--pyargs"
    return "-m", "pytest", *options, *(f"{SUITE}.{module}" for module in modules)


@pytest.fixture
def project():
    """Starts processes whose broker is a listener that nobody may connect to."""
    with (
        socket.create_server(("127.0.0.1", 0)) as broker,
        Processes(
            STREAMING_ENABLED="true",
            STREAMING_CLOUDEVENTS_SOURCE="ledger",
            STREAMING_BROKERS=f"127.0.0.1:{broker.getsockname()[1]}",
            STREAMING_CLOSE_TIMEOUT_S="2",
        ) as started,
    ):
        yield started
        broker.setblocking(False)
        with pytest.raises(BlockingIOError):
            broker.accept()


@pytest.mark.parametrize(
    "build_command", [build_django_command, build_parallel_django_command, build_pytest_command]
)
def test_the_backend_is_memory_unless_a_test_asks_for_another(project, database, build_command):
    modules = ["ordinary", "backends"]
    if build_command is build_pytest_command:
        modules.append("fixtures")
    project.start_python(*build_command(*modules), DATABASE_URL=database).wait_for_exit()


@parametrize_databases("sqlite")
@pytest.mark.parametrize("build_command", [build_django_command, build_pytest_command])
def test_the_projects_own_backend_setting_is_ignored_in_tests(project, database, build_command):
    env = {"DATABASE_URL": database, "DJANGO_SETTINGS_MODULE": f"{SUITE}.settings"}
    project.start_python(*build_command("ordinary", "backends"), **env).wait_for_exit()


@pytest.mark.parametrize("build_command", [build_django_command, build_pytest_command])
def test_test_backend_setting_selects_the_backend(project, build_command):
    output = project.start_python(
        *build_command("ordinary"), STREAMING_TEST_BACKEND="console"
    ).wait_for_exit()
    assert "order.placed id=" in output
