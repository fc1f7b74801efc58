"""A resolver, a hook or a mapping that fails never fails the write."""

from contextlib import suppress

import pytest
from django.db import DatabaseError, IntegrityError, transaction
from django.db.models import Case, IntegerField, Value, When
from django.db.models.functions import Cast
from django.db.models.lookups import GreaterThan

from midaz_streaming import publish
from tests.apps.shop.mapping import build_payment_settings
from tests.apps.shop.models import Currency, Effect, Line, Payment
from tests.support import create_transaction, run_command, summarize_event
from tests.writes import (
    CHANGES,
    INSERTS,
    execute_sql,
    in_and_out_of_atomic,
    list_park_reasons,
    on_each_vendor,
    prepare_approval,
    with_main_write_methods,
)

AMOUNT_CAST = Cast("typed_amount", IntegerField())


def run_failing_query(*_):
    execute_sql("SELECT * FROM no_such_table")


def catch_failed_query():
    with suppress(DatabaseError):
        run_failing_query()


def catch_failed_insert():
    with suppress(IntegrityError):
        Currency.objects.create(code=None)


caught_errors = pytest.mark.parametrize("catch_error", [catch_failed_query, catch_failed_insert])


@on_each_vendor
@in_and_out_of_atomic
def test_failing_query_in_resolver_parks_event(sent, configure, block):
    configure(STREAMING_TENANT_RESOLVER=run_failing_query)
    approvals = [prepare_approval(way) for way in (*INSERTS, *CHANGES)]
    with block():
        for approval in approvals:
            approval.write()
        publish("order.placed", {})
        Effect.objects.create()
    assert all(approval.stored for approval in approvals)
    assert Effect.objects.exists()
    assert (sent.summaries, list_park_reasons()) == ([], ["tenant"] * 10)

    run_command("streaming_requeue", "--tenant", "acme")
    assert [event.tenant_id for event in sent.events] == ["acme"] * 10


@in_and_out_of_atomic
@with_main_write_methods
def test_failing_query_in_hook_parks_event(sent, configure, block, way):
    configure(STREAMING_PAYLOAD_HOOK=run_failing_query)
    payment = prepare_approval(way)
    with block():
        payment.write()
    assert payment.stored
    assert (sent.summaries, list_park_reasons()) == ([], ["hook"])


@on_each_vendor
@in_and_out_of_atomic
@caught_errors
@pytest.mark.parametrize("setting", ["STREAMING_PAYLOAD_HOOK", "STREAMING_TENANT_RESOLVER"])
def test_callback_that_catches_its_database_error_publishes_event(
    sent, configure, block, catch_error, setting
):
    def run_callback(payload="acme"):
        catch_error()
        return payload

    configure(**{setting: run_callback})
    approvals = [prepare_approval(way) for way in ("create", "save", "update", "bulk_create")]
    with block():
        for approval in approvals:
            approval.write()
    assert all(approval.stored for approval in approvals)
    assert sorted(sent.summaries) == sorted(approval.summary for approval in approvals)


@in_and_out_of_atomic
@pytest.mark.parametrize("key", ["amount", "tenantId"])
def test_failing_cast_in_mapped_key_parks_only_that_event(sent, configure, block, key):
    configure(**build_payment_settings(**{key: AMOUNT_CAST}))
    with block():
        Payment.objects.create(phase=2, typed_amount="lots")
        valid_row = Payment.objects.bulk_create(
            Payment(phase=1, typed_amount=text) for text in ("7", "more")
        )[0]
        assert Payment.objects.update(phase=2) == 3
    assert Payment.objects.filter(phase=2).count() == 3
    assert sent.summaries == [summarize_event("committed", valid_row)]
    assert len(list_park_reasons()) == 2

    Payment.objects.update(typed_amount="8")
    run_command("streaming_requeue")
    assert sorted(sent.names) == ["committed", "committed", "posted"]


@in_and_out_of_atomic
def test_failing_cast_in_operation_parks_event(sent, configure, block):
    configure(
        **build_payment_settings()
        | {"STREAMING_OPERATION_FIELDS": {"amount": Cast("kind", IntegerField())}}
    )
    with block():
        invalid_row, valid_row = Payment.objects.create(phase=2), Payment.objects.create(phase=2)
        Line.objects.create(payment=invalid_row, kind="lots", value=1)
        Line.objects.create(payment=valid_row, kind="7", value=1)
    assert Line.objects.count() == 2
    assert (sent.summaries, list_park_reasons()) == (
        [summarize_event("posted", valid_row)],
        ["payload"],
    )


@in_and_out_of_atomic
def test_failing_cast_in_status_mapping_does_not_fail_the_write(sent, configure, block):
    status = Case(When(GreaterThan(AMOUNT_CAST, 0), then=Value(2)), default=Value(1))
    configure(**build_payment_settings(status=status))
    with block():
        invalid_row = Payment.objects.create(typed_amount="lots")
        invalid_row.typed_amount = "more"
        invalid_row.save()
        assert Payment.objects.update(typed_amount="most") == 1
        valid_row = Payment.objects.create(typed_amount="7")
    assert Payment.objects.get(pk=invalid_row.pk).typed_amount == "most"
    assert sent.summaries == [summarize_event("posted", valid_row)]


@on_each_vendor
def test_publish_in_failing_hook_is_rolled_back(sent, configure):
    def publish_from_hook(payload):
        publish("order.placed", {}, subject=payload["amount"])
        if payload["amount"] == "3":
            raise ZeroDivisionError

    configure(STREAMING_PAYLOAD_HOOK=publish_from_hook)
    with transaction.atomic():
        first, second, _ = (create_transaction(amount=number) for number in (1, 2, 3))
    assert sorted(sent.summaries) == sorted(
        [
            ("placed", "1"),
            ("placed", "2"),
            summarize_event("posted", first),
            summarize_event("posted", second),
        ]
    )
    assert list_park_reasons() == ["hook"]


@in_and_out_of_atomic
def test_publish_in_hook_is_published_once(sent, configure, block):
    configure(STREAMING_PAYLOAD_HOOK=lambda payload: publish("order.placed", {}) and None)
    with block():
        create_transaction().operations.create(amount=1)
    assert sorted(sent.names) == ["placed", "posted"]
