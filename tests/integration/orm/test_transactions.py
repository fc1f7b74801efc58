"""Transactions that the project manages manually."""

from contextlib import contextmanager, suppress

import pytest
from django.db import Error, connection, transaction

from midaz_streaming import publish
from testproject.ledger.models import Transaction
from tests.support import create_transaction, parametrize_databases, summarize_event
from tests.writes import (
    create_operations,
    execute_sql,
    get_operation_amounts,
    on_each_vendor,
    parametrize_write_methods,
    prepare_approval,
    with_main_write_methods,
)

with_manual_write_methods = parametrize_write_methods(
    "create", "bulk_create", "ignore_conflicts", "save", "update", "bulk_update"
)


@contextmanager
def disable_autocommit():
    transaction.set_autocommit(False)
    try:
        yield
    finally:
        transaction.rollback()
        transaction.set_autocommit(True)


@on_each_vendor
@with_manual_write_methods
def test_manual_rollback_leaves_neither_row_nor_event(sent, way):
    payment = prepare_approval(way)
    with disable_autocommit():
        payment.write()
        transaction.rollback()
        assert not payment.stored
        kept = create_transaction()
        transaction.commit()
    assert sent.summaries == [summarize_event("posted", kept)]


@on_each_vendor
@with_main_write_methods
def test_atomic_block_at_start_of_manual_transaction_publishes_only_if_stored(sent, way):
    """On SQLite its savepoint begins the transaction, so releasing it commits."""
    payment = prepare_approval(way)
    with disable_autocommit(), transaction.atomic():
        payment.write()
    assert payment.stored == (connection.vendor == "sqlite")
    assert sent.summaries == [payment.summary] * payment.stored


@on_each_vendor
def test_manual_savepoint_rollback_discards_its_events(sent):
    """On SQLite, Django makes none outside `atomic()`, and its rollback does nothing."""
    with disable_autocommit():
        create_transaction()
        savepoint = connection.savepoint()
        create_transaction()
        transaction.savepoint_rollback(savepoint)
        transaction.commit()
    assert Transaction.objects.count() == 1 + (connection.vendor == "sqlite")
    assert sorted(sent.summaries) == sorted(
        summarize_event("posted", row) for row in Transaction.objects.all()
    )


@on_each_vendor
def test_manual_rollback_discards_custom_event(sent):
    with disable_autocommit():
        publish("order.placed", {}, subject="undone")
        transaction.rollback()
        publish("order.placed", {}, subject="kept")
        transaction.commit()
    assert sent.summaries == [("placed", "kept")]


@on_each_vendor
@with_main_write_methods
def test_manual_commit_publishes_event_with_operations(sent, way):
    payment = prepare_approval(way)
    with disable_autocommit():
        payment.write()
        create_operations(payment.row, 1, 2)
        transaction.commit()
        create_operations(payment.row, 3)
    assert [get_operation_amounts(event) for event in sent.events] == [[1, 2]]


@on_each_vendor
@with_main_write_methods
def test_enabling_autocommit_commits_and_publishes(sent, way):
    payment = prepare_approval(way)
    with disable_autocommit():
        payment.write()
        create_operations(payment.row, 1)
        # This commits, except with PostgreSQL, whose drivers refuse it inside a transaction.
        try:
            transaction.set_autocommit(True)
        except Error:
            transaction.commit()
    assert payment.stored
    assert sent.summaries == [payment.summary]
    assert get_operation_amounts(sent.events[0]) == [1]


@on_each_vendor
@with_main_write_methods
def test_reused_savepoint_id_discards_only_later_events(sent, way):
    payment = prepare_approval(way)
    transaction.clean_savepoints()
    with transaction.atomic():
        with transaction.atomic():
            payment.write()
        transaction.clean_savepoints()
        with transaction.atomic():  # Has the name of the savepoint above.
            create_transaction()
            transaction.set_rollback(True)
    assert payment.stored
    assert sent.summaries == [payment.summary]


@on_each_vendor
@pytest.mark.parametrize("block", [disable_autocommit, transaction.atomic])
def test_connection_closed_before_commit_publishes_nothing(sent, block):
    with block():
        create_transaction()
        connection.close()
    kept = create_transaction()
    assert list(Transaction.objects.all()) == [kept]
    assert sent.summaries == [summarize_event("posted", kept)]


@parametrize_databases("postgresql")
def test_aborted_transaction_ends_without_error_or_event(sent):
    with transaction.atomic():
        create_transaction()
        with suppress(Error):
            execute_sql("SELECT 1 / 0")
    assert not Transaction.objects.exists()
    assert sent.summaries == []
