"""The project's receivers run as they do with the app off."""

import sys
from contextlib import ExitStack, suppress

import pytest
from django.db import IntegrityError, transaction
from django.db.models.signals import post_save, pre_save

from testproject.ledger.models import Transaction
from tests.apps.shop.models import Child, Currency, Proxy
from tests.support import (
    create_transaction,
    parametrize_databases,
    run_concurrently,
    summarize_event,
)
from tests.writes import (
    connect_receiver,
    in_and_out_of_atomic,
    on_each_vendor,
    parametrize_write_methods,
    prepare_approval,
)

either_signal = pytest.mark.parametrize("signal", [pre_save, post_save], ids=["pre", "post"])
saves = parametrize_write_methods("create", "save")


@on_each_vendor
@either_signal
@saves
def test_receiver_that_catches_integrity_error_does_not_affect_the_save(sent, signal, way):
    def insert_duplicate(**_):
        with suppress(IntegrityError):
            Currency.objects.create(pk=existing_row.pk)

    existing_row, payment = Currency.objects.create(), prepare_approval(way)
    with connect_receiver(signal, insert_duplicate):
        payment.write()
    assert payment.stored
    assert sent.summaries == [payment.summary]


@either_signal
@saves
@pytest.mark.parametrize("model", [Transaction, Proxy, Child])
@pytest.mark.parametrize("connected_first", [True, False])
def test_receiver_runs_in_autocommit(sent, configure, signal, way, model, connected_first):
    def record_transaction_state(**_):
        observations.append(transaction.get_autocommit())
        transaction.on_commit(lambda: observations.append("at once"))
        with transaction.atomic(durable=True):
            observations.append("durable")

    observations, payment = [], prepare_approval(way, model)
    configure(STREAMING_ENABLED=not connected_first)
    with connect_receiver(signal, record_transaction_state, model):
        configure(STREAMING_ENABLED=True)
        payment.write()
    assert observations == [True, "at once", "durable"]
    assert sent.summaries == [payment.summary]


@on_each_vendor
@either_signal
@saves
def test_failing_receiver_keeps_earlier_autocommit_writes(sent, signal, way):
    def raise_error(**_):
        Currency.objects.create()
        raise ZeroDivisionError

    payment = prepare_approval(way)
    with connect_receiver(signal, raise_error), pytest.raises(ZeroDivisionError):
        payment.write()
    assert transaction.get_autocommit()
    assert Currency.objects.count() == 1
    assert payment.stored == (signal is post_save)
    assert sent.summaries == [payment.summary] * payment.stored


@on_each_vendor
@saves
def test_row_is_visible_to_other_connections_in_post_save(sent, way):
    def query_other_connection(**_):
        observations.extend(run_concurrently(lambda: payment.stored))

    observations, payment = [], prepare_approval(way)
    with connect_receiver(post_save, query_other_connection):
        payment.write()
    assert observations == [True]
    assert sent.summaries == [payment.summary]


@parametrize_databases("postgresql", "mysql")
def test_row_is_unlocked_in_pre_save(sent):
    def lock_row():
        with transaction.atomic():
            return Transaction.objects.select_for_update(nowait=True).get().status

    def query_other_connection(**_):
        observations.extend(run_concurrently(lock_row))

    observations, payment = [], prepare_approval("save")
    with connect_receiver(pre_save, query_other_connection):
        payment.write()
    assert observations == ["PENDING"]


@in_and_out_of_atomic
def test_status_set_by_pre_save_receiver_decides_the_event(sent, block):
    def invert_status(instance, **_):
        instance.status = {"PENDING": "APPROVED", "APPROVED": "PENDING"}[instance.status]

    with connect_receiver(pre_save, invert_status), block():
        approved, _ = create_transaction("PENDING"), create_transaction("APPROVED")
    assert sent.summaries == [summarize_event("posted", approved)]


@in_and_out_of_atomic
def test_operations_added_by_post_save_receiver_are_published(sent, block):
    def add_operation(instance, **_):
        instance.operations.create(amount=7)

    with connect_receiver(post_save, add_operation), block():
        create_transaction()
    assert [len(event.data["operations"]) for event in sent.events] == [1]


@on_each_vendor
def test_failed_save_leaves_no_transaction_open(sent):
    first = create_transaction()
    with pytest.raises(IntegrityError):
        create_transaction(pk=first.pk)
    assert transaction.get_autocommit()
    second = create_transaction()
    assert run_concurrently(Transaction.objects.count) == [2]
    assert sorted(sent.summaries) == sorted(
        [summarize_event("posted", first), summarize_event("posted", second)]
    )


@pytest.mark.slow
def test_receivers_connected_during_concurrent_saves_run_once(sent):
    def record_call(instance, signal, **_):
        calls.append((instance.pk, signal))

    def save_rows():
        for _ in range(100):
            with (
                connect_receiver(pre_save, lambda **_: None),
                connect_receiver(post_save, lambda **_: None),
            ):
                create_transaction()

    calls = []
    with ExitStack() as stack:
        stack.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(1e-5)
        stack.enter_context(connect_receiver(pre_save, record_call))
        stack.enter_context(connect_receiver(post_save, record_call))
        run_concurrently(*[save_rows] * 8)
    assert len(calls) == len(set(calls)) == 1600
    assert len(sent.summaries) == len(set(sent.summaries)) == 800
