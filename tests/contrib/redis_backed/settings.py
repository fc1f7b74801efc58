"""A project with the packages that need Redis: a query cache and three task queues."""

import os

from tests.servers import find_free_port
from tests.settings import *  # noqa: F403

# The tests start Redis here, and their other processes inherit the port.
REDIS_PORT = int(os.environ.setdefault("REDIS_BACKED_PORT", str(find_free_port())))
REDIS_URL = f"redis://127.0.0.1:{REDIS_PORT}"

INSTALLED_APPS = [
    *INSTALLED_APPS,  # noqa: F405
    "cacheops",
    "django_dramatiq",
    "django_rq",
    "huey.contrib.djhuey",
    "tests.contrib.redis_backed",
]
CACHEOPS_REDIS = REDIS_URL
CACHEOPS = {"*.*": {"ops": "all", "timeout": 600}, "migrations.*": None}
RQ_QUEUES = {"default": {"URL": REDIS_URL}}
HUEY = {"name": "tasks", "immediate": False, "connection": {"url": REDIS_URL}}
DRAMATIQ_BROKER = {
    "BROKER": "dramatiq.brokers.redis.RedisBroker",
    "OPTIONS": {"url": REDIS_URL},
    "MIDDLEWARE": ["django_dramatiq.middleware.DbConnectionsMiddleware"],
}
