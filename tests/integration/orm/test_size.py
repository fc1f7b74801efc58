"""Large writes and long transactions."""

import sys

import pytest
from django.db import connection, transaction

from midaz_streaming import publish
from midaz_streaming.models import OutboxEvent
from testproject.ledger.models import Transaction
from tests.apps.shop.models import Effect
from tests.support import create_transaction, parametrize_databases
from tests.writes import execute_sql

ENABLED = {
    "STREAMING_ENABLED": "true",
    "STREAMING_CLOUDEVENTS_SOURCE": "ledger",
    "STREAMING_BACKEND": "tests.integration.orm.backends.UnresponsiveBackend",
}


@pytest.fixture
def fill_table(database):
    """Copies one row many times, in the database."""

    def copy_row(status, count):
        create_transaction(status)
        columns = ", ".join(field.column for field in Transaction._meta.fields[1:])
        keys, numbers = {
            "postgresql": ("gen_random_uuid()", f"generate_series(2, {count})"),
            "mysql": ("CONCAT('00000000000040008000', LPAD(seq, 12, '0'))", f"seq_2_to_{count}"),
        }[connection.vendor]
        execute_sql(
            f"INSERT INTO ledger_transaction (id, {columns}) "
            f"SELECT {keys}, {columns} FROM ledger_transaction, {numbers}"
        )

    yield copy_row
    with connection.constraint_checks_disabled():
        cascade = " CASCADE" * (connection.vendor == "postgresql")
        for model in (Transaction, OutboxEvent):
            execute_sql(f"TRUNCATE {model._meta.db_table}{cascade}")


@pytest.mark.slow
@parametrize_databases("postgresql", "mariadb")
def test_update_of_300_000_rows_without_events_takes_little_memory(
    fill_table, bare_processes, database
):
    fill_table("APPROVED", 300_000)
    output = bare_processes.start_script(
        """
        import re
        from pathlib import Path
        from django.db.models.functions import Lower

        def read_peak_memory():
            return int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

        Transaction.objects.filter(pk=Transaction.objects.first().pk).update(status="APPROVED")
        before = read_peak_memory()
        assert Transaction.objects.update(status="APPROVED") == 300_000
        with transaction.atomic():
            assert Transaction.objects.update(status=Lower("status")) == 300_000
        print((read_peak_memory() - before) // 1024)
        """,
        DATABASE_URL=database,
        **ENABLED,
    ).wait_for_exit(seconds=200)
    assert int(output) < 50
    assert not OutboxEvent.objects.exists()


@pytest.mark.slow
@pytest.mark.timeout(600)
@parametrize_databases("mariadb")
def test_update_of_500_000_rows_stores_every_event(fill_table, bare_processes, database):
    fill_table("PENDING", 500_000)
    bare_processes.start_script(
        """
        import os
        with transaction.atomic():
            assert Transaction.objects.update(status="APPROVED") == 500_000
        os._exit(0)
        """,
        DATABASE_URL=database,
        **ENABLED,
    ).wait_for_exit(seconds=500)
    assert OutboxEvent.objects.filter(reason="").count() == 500_000


def delete_another_model(row):
    Effect.objects.create().delete()


def delete_operation(row):
    row.operations.create(amount=1).delete()


def delete_row(row):
    row.delete()


def roll_back_savepoint(row):
    with transaction.atomic():
        create_transaction()
        transaction.set_rollback(True)


def publish_event(row):
    publish("order.placed", {}, subject=row.pk)


@pytest.mark.parametrize(
    "next_step",
    [
        delete_another_model,
        delete_operation,
        delete_row,
        roll_back_savepoint,
        publish_event,
    ],
)
def test_call_count_grows_linearly_with_writes_in_one_transaction(sent, next_step):
    def count_calls(rounds):
        """Count function calls, which a busy machine doesn't change as it does time."""

        def count_call(*_):
            nonlocal calls
            calls += 1

        calls = 0
        sys.setprofile(count_call)
        try:
            with transaction.atomic():
                for _ in range(rounds):
                    next_step(create_transaction())
        finally:
            sys.setprofile(None)
        assert sent.names.count("posted") == rounds
        sent.clear()
        return calls

    count_calls(2)
    assert count_calls(500) < 11 * count_calls(50)
