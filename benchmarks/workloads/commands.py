"""SQL, management commands and views."""

import json
import logging
import time
from contextlib import suppress
from io import StringIO

from django.conf import settings
from django.core.management import CommandError, call_command
from django.db import connection

# Lazy, because the test client would count toward the relay's memory.
lazy from django.test import Client, override_settings

from benchmarks.workloads.timing import measure_median_seconds
lazy from benchmarks.apps.schemas.models import Tenant
lazy from midaz_streaming import DeadLetter, handler


def execute_sql(statement):
    with connection.cursor() as cursor:
        cursor.execute(statement)
        return cursor.fetchall() if cursor.description else None


def list_columns(table):
    with connection.cursor() as cursor:
        return [
            column.name for column in connection.introspection.get_table_description(cursor, table)
        ]


def measure_command(*arguments):
    """Return the seconds that a management command takes, and its output."""
    output = StringIO()
    started_at = time.perf_counter()
    call_command(*arguments, stdout=output)
    return time.perf_counter() - started_at, output.getvalue()


def measure_status(expected_count):
    """Return the seconds of `streaming_status`, which exits with 1 if events are late."""
    output = StringIO()
    started_at = time.perf_counter()
    with suppress(CommandError):
        call_command("streaming_status", "--json", stdout=output)
    seconds = time.perf_counter() - started_at
    assert json.loads(output.getvalue())["outbox"]["default"]["backlog"] == expected_count
    return seconds


def create_dead_letters():
    """Make a dead letter of each event on the topic, with a handler whose replay succeeds."""
    is_failing = True

    @handler("transaction.posted")
    def handle_event(event):
        if is_failing:
            raise DeadLetter("The benchmark needs dead letters.")

    logging.disable(logging.ERROR)
    override_settings(
        STREAMING_CONSUMER_GROUP=settings.SOURCE, STREAMING_CONSUMER_APPS=settings.SOURCE
    ).enable()
    measure_command("streaming_consume", "--idle-exit", "0.5")
    is_failing = False


def enter_new_tenant(schema_name):
    """Do what the middleware of django-tenants does for a request."""
    tenant = Tenant(schema_name=schema_name)
    tenant.save(verbosity=0)
    connection.set_tenant(tenant)


def measure_manifest_view():
    client = Client()
    return measure_median_seconds(lambda: client.get("/v1/streaming/manifest"), 1000)
