import pytest
from django.conf import settings
from redis import Redis

from tests import servers
from tests.conftest import run_server


@pytest.fixture(scope="session")
def redis():
    yield from run_server(servers.Redis(settings.REDIS_PORT))


@pytest.fixture(autouse=True)
def empty_redis(redis):
    with Redis("127.0.0.1", redis.port) as client:
        client.flushall()


@pytest.fixture
def processes(processes):
    processes.env["DJANGO_SETTINGS_MODULE"] = "tests.contrib.redis_backed.settings"
    return processes
