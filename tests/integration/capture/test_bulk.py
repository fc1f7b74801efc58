from collections import Counter

import pytest
from django.db import OperationalError, connection, transaction
from django.db.models import Count, F, Q, Value
from django.db.models.functions import Upper
from django.test import override_settings
from django.test.utils import CaptureQueriesContext

from midaz_streaming import flush
from testproject.ledger.models import Transaction
from tests.apps.shop.mapping import PAYMENTS
from tests.apps.shop.models import Child, Payment, Proxy
from tests.support import (
    build_transaction,
    create_transaction,
    on_all_databases,
    parametrize_databases,
    run_concurrently,
    summarize_event,
)

rows = Transaction.objects
APPROVE = {"status": "APPROVED"}


def upsert_rows(model, objs, fields, unique):
    target = unique if connection.features.supports_update_conflicts_with_target else None
    return model.objects.bulk_create(
        objs, update_conflicts=True, update_fields=fields, unique_fields=target
    )


@on_all_databases
@pytest.mark.parametrize("extra", [{}, {"parent_transaction__status__isnull": True}])
def test_conditional_update_by_eight_writers_has_one_winner(sent, extra):
    row = create_transaction("PENDING")
    pending = rows.filter(pk=row.pk, status="PENDING", **extra)
    assert sorted(run_concurrently(*[lambda: pending.all().update(status="APPROVED")] * 8)) == [
        0
    ] * 7 + [1]
    assert sent.summaries == [summarize_event("committed", row)]


@on_all_databases
@pytest.mark.parametrize("method", ["update", "bulk_update"])
def test_bulk_update_publishes_only_changed_rows(sent, method):
    pending_rows = [create_transaction("PENDING") for _ in range(3)]
    all_rows = [*pending_rows, create_transaction(), create_transaction()]
    sent.clear()
    for row in all_rows:
        row.status = "APPROVED"
    assert (
        rows.update(status="APPROVED")
        if method == "update"
        else rows.bulk_update(all_rows, ["status"])
    ) == 5
    assert sorted(sent.summaries) == sorted(
        summarize_event("committed", row) for row in pending_rows
    )


@on_all_databases
@pytest.mark.parametrize(
    "select",
    [
        lambda: rows.filter(operations__amount__gt=0),
        lambda: rows.filter(operations__amount__gt=0).distinct(),
        lambda: rows.annotate(count=Count("operations")).filter(count=2),
        lambda: rows.filter(amount=2).order_by("-amount").select_related("parent_transaction"),
        lambda: rows.filter(amount=2).only("amount").select_for_update(),
        lambda: rows.filter(amount=2).values("amount"),
        lambda: Proxy.objects.filter(amount=2),
        lambda: Child.objects.all(),
    ],
)
def test_update_through_complex_queryset_publishes_its_row(sent, select):
    create_transaction("PENDING")
    row = Child.objects.create(amount=2, description="canceled")
    for _ in range(2):
        row.operations.create(type="DEBIT", amount=1)
    assert select().update(status=Upper("description")) == 1
    assert sent.summaries == [summarize_event("canceled", row)]


@on_all_databases
def test_update_with_subquery_on_its_own_table_ends_as_with_app_off(sent):
    create_transaction("PENDING")
    row = create_transaction("PENDING")
    row.operations.create(type="DEBIT", amount=1)
    queryset = rows.exclude(operations=None).order_by("-amount")
    if connection.vendor == "mysql" and not connection.mysql_is_mariadb:
        for is_enabled in (False, True):
            with (
                override_settings(STREAMING_ENABLED=is_enabled),
                pytest.raises(OperationalError, match="can't specify target table"),
            ):
                queryset.update(status="CANCELED")
        assert sent.summaries == []
    else:
        assert queryset.update(status="CANCELED") == 1
        assert sent.summaries == [summarize_event("canceled", row)]


@pytest.mark.parametrize(
    ("approve", "reads"),
    [
        (lambda row: rows.filter(pk=str(row.pk), status=row.Status.PENDING).update(**APPROVE), 1),
        (lambda row: rows.filter(pk=row.pk).update(**APPROVE), 1),
        (lambda row: rows.filter(parent_transaction=None).update(**APPROVE), 1),
        (
            lambda row: build_transaction(pk=row.pk).save(
                force_update=True, update_fields=["status"]
            ),
            1,
        ),
    ],
)
def test_update_reads_previous_status_with_one_query(sent, approve, reads):
    row = create_transaction("PENDING")
    with transaction.atomic(), CaptureQueriesContext(connection) as queries:
        approve(row)
    assert [query["sql"][:6] for query in queries] == ["SELECT"] * reads + ["UPDATE"]
    assert sent.summaries == [summarize_event("committed", row)]


@on_all_databases
def test_filter_on_status_without_a_change_publishes_nothing(sent):
    row = create_transaction()
    sent.clear()
    for condition in (
        Q(pk=row.pk) | Q(status="PENDING"),
        Q(pk=row.pk) & ~Q(status="PENDING"),
        Q(pk=row.pk, status__lt="PENDING"),
        Q(pk=row.pk, status=F("status")),
    ):
        assert rows.filter(condition).update(**APPROVE) == 1
    assert rows.filter(pk=row.pk, status="PENDING").update(**APPROVE) == 0
    assert sent.summaries == []


def test_earlier_event_keeps_its_description_after_conditional_update(sent):
    with transaction.atomic():
        row = create_transaction(status_description="paid")
        rows.filter(pk=row.pk, status="APPROVED").update(status="CANCELED", status_description="no")
    assert [event.data["status"]["description"] for event in sent.events] == ["paid", "no"]


def test_random_filter_is_evaluated_once(sent):
    rows.bulk_create([build_transaction("PENDING") for _ in range(50)])
    assert rows.filter(pk__in=rows.order_by("?").values("pk")[:10]).update(status="APPROVED") == 10
    assert {subject for _, subject in sent.summaries} == {
        str(row.pk) for row in rows.filter(status="APPROVED")
    }


def test_update_keeps_result_cache_alias_and_slice_behaviour(sent):
    parent = create_transaction("PENDING")
    child = create_transaction("PENDING", parent_transaction=parent)
    cached = parent.reversals.all()
    assert [row.status for row in cached] == ["PENDING"]
    assert (
        cached.alias(to=Value("APPROVED")).update(status=F("to"))
        == cached.update(status="APPROVED")
        == 1
    )
    assert [row.status for row in cached] == ["APPROVED"]
    assert (
        rows.none().update(status="APPROVED")
        == rows.filter(amount=9).update(status="APPROVED")
        == 0
    )
    with pytest.raises(TypeError, match="slice"):
        rows.all()[:1].update(status="APPROVED")
    with CaptureQueriesContext(connection) as queries:
        rows.update(description="no status")
    assert len(queries) == 1
    assert sent.summaries == [summarize_event("committed", child)]


def test_row_inserted_after_the_lock_is_not_updated_without_event(sent):
    create_transaction("PENDING")

    def insert_first(execute, sql, *args):
        if sql.startswith("UPDATE"):
            run_concurrently(lambda: create_transaction("PENDING"))
        return execute(sql, *args)

    with connection.execute_wrapper(insert_first):
        count = rows.filter(status="PENDING").update(status="APPROVED")
    assert count == rows.filter(status="APPROVED").count() == len(sent.summaries)


@on_all_databases
def test_bulk_create_publishes_approved_rows(sent):
    original = build_transaction()
    reversal = build_transaction(parent_transaction=original)
    created_rows = rows.bulk_create(
        row
        for row in (original, build_transaction("PENDING"), build_transaction("NOTED"), reversal)
    )
    assert len(created_rows) == 4
    assert sent.summaries == [
        summarize_event("posted", original),
        summarize_event("reverted", reversal),
    ]


def test_bulk_create_publishes_original_before_its_reversal(sent):
    original = build_transaction()
    rows.bulk_create([build_transaction(parent_transaction_id=original.pk), original])
    assert sent.names == ["posted", "reverted"]


@on_all_databases
@pytest.mark.parametrize("callers", [1, 2])
def test_conflict_options_publish_only_written_rows(sent, callers):
    stored, fresh, another = create_transaction("PENDING"), build_transaction(), build_transaction()

    def copy_rows(*originals):
        return [build_transaction(pk=row.pk) for row in originals]

    run_concurrently(
        *[lambda: rows.bulk_create(copy_rows(stored, fresh), ignore_conflicts=True)] * callers
    )
    assert sent.summaries == [summarize_event("posted", fresh)]
    sent.clear()
    run_concurrently(
        *[lambda: upsert_rows(Transaction, copy_rows(stored, another), ["status"], ["pk"])]
        * callers
    )
    assert sorted(sent.summaries) == [
        summarize_event("committed", stored),
        summarize_event("posted", another),
    ]


@on_all_databases
def test_conflicts_on_natural_key_publish_the_stored_rows(sent, configure):
    configure(**PAYMENTS)
    pending_rows = Payment.objects.create(reference="a")
    ignored = Payment.objects.bulk_create(
        [Payment(reference=name, phase=2) for name in "abb"], ignore_conflicts=True
    )
    assert [row.pk for row in ignored] == [None] * 3
    assert sent.summaries == [summarize_event("posted", Payment.objects.get(reference="b"))]
    sent.clear()
    # An expression hides the key, so the first attempt meets a row that it has not locked.
    objs = [
        Payment(reference=Value("a"), phase=2),
        Payment(reference="b", phase=3),
        Payment(reference="c", phase=2),
    ]
    created_rows = upsert_rows(Payment, objs, ["phase"], ["reference"])
    stored = Payment.objects.get(reference="c")
    returns = connection.features.can_return_rows_from_bulk_insert
    assert [created_rows[0].pk, created_rows[2].pk] == (
        [pending_rows.pk, stored.pk] if returns else [None, None]
    )
    assert sorted(sent.summaries) == [
        summarize_event("committed", pending_rows),
        summarize_event("posted", stored),
    ]


@parametrize_databases("postgresql", "mariadb")
def test_row_inserted_just_before_upsert_is_published_as_updated(sent):
    row, race_results = build_transaction("PENDING"), []

    def insert_first(execute, sql, *args):
        if sql.startswith("INSERT") and not race_results:
            race_results.append(run_concurrently(row.save))
        return execute(sql, *args)

    with connection.execute_wrapper(insert_first):
        upsert_rows(Transaction, [build_transaction(pk=row.pk)], ["status"], ["pk"])
    assert sent.summaries == [summarize_event("committed", row)]


@pytest.mark.slow
@pytest.mark.timeout(600)
@parametrize_databases("postgresql", "sqlite", "mariadb")
def test_bulk_writes_of_100_000_rows_take_queries_by_batch(sent, configure):
    configure(**PAYMENTS)
    queries = []
    with connection.execute_wrapper(lambda execute, *args: (queries.append(1), execute(*args))[1]):
        with transaction.atomic():
            Payment.objects.bulk_create(
                (Payment(reference=number, phase=2) for number in range(100_000)), batch_size=5000
            )
        assert Payment.objects.update(phase=9) == 100_000
    assert len(queries) < 4000
    assert flush(300)  # A quarter of a minute alone, but it may share two cores with the chaos run.
    summaries = sent.summaries
    assert Counter(name for name, _ in summaries) == {"posted": 100_000, "canceled": 100_000}
    assert set({subject: name for name, subject in summaries}.values()) == {"canceled"}
