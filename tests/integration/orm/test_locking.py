"""Lock waits and the results of races are the same with the app on and off."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from threading import Barrier, BrokenBarrierError
from uuid import UUID

import pytest
from django.db import connection, connections, transaction

from midaz_streaming import unit_of_work
from testproject.ledger.models import Transaction
from tests.apps.bank.models import Transfer
from tests.apps.shop.mapping import build_payment_settings
from tests.apps.shop.models import Currency, Payment
from tests.integration.orm.isolation import use_isolation_level
from tests.servers import wait_until
from tests.support import create_transaction, parametrize_databases, run_concurrently
from tests.writes import (
    CHANGES,
    INSERTS,
    build_upsert_options,
    execute_sql,
    in_and_out_of_atomic,
    parametrize_write_methods,
    prepare_approval,
)

on_and_off = pytest.mark.parametrize("enabled", [True, False], ids=["on", "off"])
CODES = {"p": "PENDING", "a": "APPROVED", "c": "CANCELED"}
LOCK_WAIT_SQL = {
    "postgresql": "SELECT 1 FROM pg_locks WHERE NOT granted",
    "mysql": "SELECT 1 FROM information_schema.innodb_trx WHERE trx_state = 'LOCK WAIT'",
}


@contextmanager
def open_other_connection():
    """Yield a function that starts a job on another connection, as one unit of work."""
    with ThreadPoolExecutor(1) as pool:
        try:
            yield lambda job, **kwargs: pool.submit(unit_of_work()(job), **kwargs)
        finally:
            pool.submit(connections.close_all)


def wait_until_blocked(job):
    # InnoDB refreshes its list only when nobody has read it for a tenth of a second.
    wait_until(lambda: job.done() or execute_sql(LOCK_WAIT_SQL[connection.vendor]), pause=0.15)


@parametrize_databases("postgresql", "mariadb", "mysql")
@parametrize_write_methods("save", "update")
@pytest.mark.parametrize("level", ["repeatable read", "serializable"])
def test_concurrent_autocommit_writes_succeed_at_stricter_isolation_level(
    sent, database, way, level
):
    with use_isolation_level(database, level), open_other_connection() as start:
        payment = prepare_approval(way)
        with transaction.atomic():
            Transaction.objects.update(description="first")
            wait_until_blocked(second := start(payment.write))
        second.result()
        assert sent.summaries == [payment.summary]


@parametrize_databases("postgresql", "mariadb", "mysql")
def test_eight_autocommit_saves_at_repeatable_read_publish_one_event(sent, database):
    with use_isolation_level(database):
        for _ in range(5):
            payment = prepare_approval("save")
            run_concurrently(*[payment.write] * 8)
            assert sent.summaries == [payment.summary]
            sent.clear()


@parametrize_databases("mariadb", "mysql")
@parametrize_write_methods(*CHANGES)
@pytest.mark.parametrize("model", [Transaction, Transfer])
def test_stale_snapshot_neither_duplicates_nor_hides_an_event(
    sent, database, configure, way, model
):
    """A save changes `updated_at` in a Transaction, but may leave a Transfer just as it was."""
    configure(STREAMING_TRANSACTION_MODEL=model._meta.label)
    with use_isolation_level(database):
        payment = prepare_approval(way, model, pk=model._meta.pk.to_python(1))
        for snapshot, concurrent_status, expected_names in (
            ("PENDING", "APPROVED", ["committed"]),
            ("APPROVED", "CANCELED", ["canceled", "committed"]),
        ):
            with transaction.atomic():
                assert model.objects.get().status == snapshot
                run_concurrently(partial(model.objects.update, status=concurrent_status))
                payment.write()
            assert sent.names == expected_names
            sent.clear()


@parametrize_databases("mariadb", "mysql")
@parametrize_write_methods("save", "update")
@pytest.mark.parametrize("concurrent_status", ["APPROVED", "CANCELED"])
@pytest.mark.parametrize("cents", [0, 1])
def test_stale_snapshot_with_status_in_another_table_publishes_each_change(
    sent, database, configure, way, concurrent_status, cents
):
    configure(
        **build_payment_settings(status="currency__code") | {"STREAMING_STATUS_VALUES": CODES}
    )
    states = {status: Currency.objects.create(code=code) for code, status in CODES.items()}
    with use_isolation_level(database):
        row = Payment.objects.create(currency=states["PENDING"])
        with transaction.atomic():
            assert Payment.objects.get().currency == states["PENDING"]
            run_concurrently(lambda: Payment.objects.update(currency=states[concurrent_status]))
            row.currency, row.cents = states["APPROVED"], cents
            row.save() if way == "save" else Payment.objects.update(
                currency=row.currency, cents=cents
            )
        assert sent.names == (
            ["canceled", "committed"] if concurrent_status == "CANCELED" else ["committed"]
        )


@parametrize_databases("mariadb", "mysql")
@in_and_out_of_atomic
@parametrize_write_methods(*INSERTS, "upsert", "save", "update")
def test_writers_of_different_rows_take_no_gap_lock(sent, database, block, way):
    def synchronize_inserts(execute, statement, *rest):
        """Hold each insert until the other writer has taken the locks that come before it."""
        if statement.startswith("INSERT"):
            with suppress(BrokenBarrierError):
                barrier.wait(2)
        return execute(statement, *rest)

    def write_approval(payment):
        with connection.execute_wrapper(synchronize_inserts), block():
            if way == "upsert":
                Transaction.objects.bulk_create([payment.row], **build_upsert_options())
            else:
                payment.write()

    barrier = Barrier(2)
    with use_isolation_level(database):
        approvals = [prepare_approval("create" if way == "upsert" else way) for _ in range(2)]
        run_concurrently(
            *(lambda approval=approval: write_approval(approval) for approval in approvals)
        )
        assert sorted(sent.summaries) == sorted(approval.summary for approval in approvals)


@on_and_off
@pytest.mark.parametrize(
    ("database", "keys"),
    [("postgresql", (3, 2, 1)), ("postgresql", (1, 2, 3)), ("mariadb", (1, 2, 3))],
    indirect=["database"],
)
def test_update_of_many_rows_locks_them_in_statement_order(sent, configure, enabled, keys):
    """The other writer takes the rows as the table holds them, as a plain UPDATE does."""
    configure(STREAMING_ENABLED=enabled)
    if connection.vendor == "postgresql":  # It would put rows in the gaps that earlier tests left.
        with connection.cursor() as cursor:
            cursor.execute(f"TRUNCATE {Transaction._meta.db_table} CASCADE")
    first, *rest = (create_transaction("PENDING", pk=UUID(int=key, version=4)) for key in keys)
    with open_other_connection() as start:
        with transaction.atomic():
            first.save(update_fields=["description"])
            wait_until_blocked(update := start(Transaction.objects.update, status="APPROVED"))
            for row in rest:
                row.save(update_fields=["description"])
        assert update.result() == 3
    assert sent.names == (["committed"] * 3 if enabled else [])


@on_and_off
@parametrize_write_methods(*CHANGES[:3])
def test_status_change_does_not_wait_for_writer_of_operations(sent, configure, enabled, way):
    configure(STREAMING_ENABLED=enabled)
    payment = prepare_approval(way)
    with open_other_connection() as start, transaction.atomic():
        execute_sql("SET CONSTRAINTS ALL IMMEDIATE")
        payment.row.operations.create(amount=1)
        start(payment.write).result(20)
    assert sent.summaries == ([payment.summary] if enabled else [])


@parametrize_databases("postgresql", "mariadb", "mysql")
@parametrize_write_methods("save", "update")
def test_commit_does_not_wait_for_locked_operation(sent, way):
    payment = prepare_approval(way)
    operation = payment.row.operations.create(amount=1)
    with open_other_connection() as start, transaction.atomic():
        operation.save(update_fields=["amount"])
        start(transaction.atomic(payment.write)).result(20)
    assert sent.summaries == [payment.summary]
