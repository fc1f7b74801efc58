"""Helpers for the delivery tests."""

import json
from collections import defaultdict
from contextlib import contextmanager, suppress
from io import StringIO

from django.core.management import CommandError, call_command
from django.db import transaction
from django.test import override_settings

from midaz_streaming import publish
from midaz_streaming.models import OutboxEvent
from midaz_streaming.outbox import process
from tests.integration.outbox.backends import FailingBackend
from tests.support import create_transaction, parametrize_databases

outbox = OutboxEvent.objects.order_by("id")
on_each_database = parametrize_databases("postgresql", "mysql", "mariadb", "sqlite")


def build_ledger_environment(database, backend):
    """The environment of another process of the service that the `sent` fixture configures."""
    return {
        "DATABASE_URL": database,
        "STREAMING_ENABLED": "true",
        "STREAMING_CLOUDEVENTS_SOURCE": "ledger",
        "STREAMING_BACKEND": f"{backend.__module__}.{backend.__name__}",
        "STREAMING_CLOSE_TIMEOUT_S": "1",
    }


def commit_transaction(**fields):
    """Create a transaction inside `atomic()`, so that its event is final and not a draft."""
    with transaction.atomic():
        return create_transaction(**fields)


def publish_orders(numbers, subject=lambda number: None):
    """Commit an event for each number."""
    with transaction.atomic():
        for number in numbers:
            publish("order.placed", {"n": number}, subject=subject(number))


@contextmanager
def keep_events_unsent(**settings):
    """Leave what the block writes in the outbox, as a process that ended long ago would."""
    with override_settings(STREAMING_BACKEND=FailingBackend, **settings):
        yield
        process.close_relays(0.2)
    outbox.exclude(available_at=None).update(available_at=0)


def get_order_numbers(events):
    return [event.data["n"] for event in events]


def group_by_subject(events):
    numbers_by_subject = defaultdict(list)
    for event in events:
        numbers_by_subject[event.headers.get("ce-subject")].append(event.data["n"])
    return dict(numbers_by_subject)


def read_status_report():
    output = StringIO()
    with suppress(CommandError):  # It has found problems, which are in the report.
        call_command("streaming_status", "--json", stdout=output)
    return json.loads(output.getvalue())
