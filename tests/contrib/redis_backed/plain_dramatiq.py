"""Dramatiq without django-dramatiq: the module sets Django up, and then creates its broker."""

import django
from django.conf import settings

settings.INSTALLED_APPS.remove("django_dramatiq")
django.setup()

import dramatiq  # noqa: E402
from dramatiq.brokers.redis import RedisBroker  # noqa: E402

dramatiq.set_broker(RedisBroker(url=settings.REDIS_URL))

from tests.contrib.redis_backed import tasks  # noqa: E402, F401
