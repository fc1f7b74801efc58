"""A program sees the same with the app on as with it off."""

import os

import pytest
from django.core.management.color import no_style
from django.db import connection
from django.test import override_settings
from hypothesis import HealthCheck, given, settings

from midaz_streaming.models import OutboxEvent
from tests.apps.bank.models import TRANSFERS, Leg, Share, Transfer
from tests.apps.shop.models import Effect
from tests.integration.orm.programs import Interpreter, programs
from tests.writes import on_each_vendor

TABLES = [model._meta.db_table for model in (Transfer, Leg, Share, Effect)]


def run_on_empty_tables(program):
    statements = connection.ops.sql_flush(no_style(), TABLES, reset_sequences=True)
    connection.ops.execute_sql_flush(statements)
    return Interpreter(program).trace


@pytest.mark.slow
@on_each_vendor
@settings(max_examples=int(os.environ.get("PROGRAMS", 60)), suppress_health_check=list(HealthCheck))
@given(program=programs)
def test_program_sees_same_rows_results_exceptions_and_signals_with_app_on(sent, program):
    sent.clear()
    with override_settings(STREAMING_ENABLED=False):
        off = run_on_empty_tables(program)
    with override_settings(**TRANSFERS):
        assert run_on_empty_tables(program) == off
        events = sent.events

    assert not OutboxEvent.objects.exists()
    published_subjects = {
        event.subject for event in events if event.data["status"]["code"] == "APPROVED"
    }
    assert {str(row.pk) for row in Transfer.objects.filter(status="APPROVED")} <= published_subjects
