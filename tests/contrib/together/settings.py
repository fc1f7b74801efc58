"""One project with all the other packages except django-tenants, on PostgreSQL."""

import logging

import sentry_sdk
from sentry_sdk.integrations.django import DjangoIntegration
from sentry_sdk.integrations.logging import LoggingIntegration

from tests.contrib.together.monitoring import RecordingTransport
from tests.settings import *  # noqa: F403

INSTALLED_APPS = [
    *INSTALLED_APPS,  # noqa: F405
    "auditlog",
    "cachalot",
    "django_read_only",
    "django_tasks_db",
    "pghistory",
    "pgtrigger",
    "polymorphic",
    "rest_framework",
    "reversion",
    "safedelete",
    "simple_history",
    "tests.contrib.together.books",
]
MIDDLEWARE = [
    *MIDDLEWARE,  # noqa: F405
    "auditlog.middleware.AuditlogMiddleware",
    "pghistory.middleware.HistoryMiddleware",
    "simple_history.middleware.HistoryRequestMiddleware",
]
ROOT_URLCONF = "tests.contrib.together.urls"
TASKS = {
    "default": {"BACKEND": "django.tasks.backends.immediate.ImmediateBackend"},
    "database": {"BACKEND": "django_tasks_db.DatabaseBackend"},
}

sentry_sdk.init(
    transport=RecordingTransport(),
    traces_sample_rate=1.0,
    integrations=[DjangoIntegration(), LoggingIntegration(event_level=logging.ERROR)],
    auto_enabling_integrations=False,
)
