"""Which changes of a tracked row publish which events."""

import tracemalloc
from contextlib import contextmanager
from decimal import Decimal

import pytest
from django.db import connection, models, transaction
from django.db.models import Q
from django.db.models.signals import post_delete
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from midaz_streaming import suppress, watch
from midaz_streaming.models import OutboxEvent
from testproject.ledger.models import Operation, Transaction
from tests.apps.shop.models import Company, Customer, Invoice, Item, Payment, Tag
from tests.integration.capture.test_bulk import upsert_rows
from tests.integration.mapping.conftest import pop_event_keys
from tests.support import (
    create_transaction,
    on_all_databases,
    parametrize_databases,
    run_concurrently,
    summarize_event,
)
from tests.writes import execute_sql

invoices = Invoice.objects
FIELDS = {"total": "total", "payer": "customer__email", "updatedAt": "updated_at"}
CREATED, UPDATED, DELETED, OVERDUE = (
    f"invoice.{name}" for name in ("created", "updated", "deleted", "overdue")
)


@pytest.fixture
def invoice_events(sent, track):
    track(
        Invoice,
        "invoice",
        fields=FIELDS,
        deleted_fields=list(FIELDS),
        deleted=Q(deleted_at__isnull=False),
        facts={"overdue": Q(state="late")},
    )
    return sent


@on_all_databases
def test_create_update_and_delete_each_publish_their_event(invoice_events):
    row = invoices.create(total=Decimal("10.50"), customer=Customer.objects.create(email="a@b"))
    pk, row.total = row.pk, 11
    row.save()
    invoices.update(state="late")
    row.delete()
    assert [(event.key, event.subject, event.data["total"]) for event in invoice_events.events] == [
        (CREATED, str(pk), "10.5"),
        (UPDATED, str(pk), "11"),
        (OVERDUE, str(pk), "11"),
        (DELETED, str(pk), "11"),
    ]
    data = invoice_events.events[-1].data
    assert (list(data), data["id"], data["payer"]) == (["id", *FIELDS], str(pk), "a@b")


@on_all_databases
def test_update_of_unmapped_column_publishes_nothing(invoice_events):
    row = invoices.create(customer=Customer.objects.create())
    pop_event_keys(invoice_events)
    row.note = "unmapped"
    row.save()  # Also moves updatedAt.
    invoices.update(total=0)
    Customer.objects.update(email="another row's column")
    assert pop_event_keys(invoice_events) == []
    invoices.update(customer=None)
    assert pop_event_keys(invoice_events) == [UPDATED]


def test_save_without_watched_field_adds_no_query(invoice_events):
    row = invoices.create()
    with CaptureQueriesContext(connection) as queries:
        row.save(update_fields=["note", "updated_at"])
        invoices.update(note="x")
    assert len(queries) == 2


@on_all_databases
def test_commit_with_several_writes_publishes_at_most_one_update(invoice_events):
    with transaction.atomic():
        row = invoices.create()
        invoices.update(total=5)
    assert [(event.key, event.data["total"]) for event in invoice_events.events] == [(CREATED, "5")]
    pop_event_keys(invoice_events)
    for totals, expected in (([6, 7], [UPDATED]), ([8, 7], [])):
        with transaction.atomic():
            for row.total in totals:
                row.save()
        assert pop_event_keys(invoice_events) == expected
    with transaction.atomic():
        invoices.update(total=9)
        invoices.all().delete()
    assert [(event.key, event.data["total"]) for event in invoice_events.events] == [(DELETED, "9")]


@on_all_databases
def test_bulk_writes_publish_events_for_changed_rows(invoice_events):
    invoices.bulk_create([Invoice(pk=1), Invoice(pk=2, state="late")])
    assert sorted(pop_event_keys(invoice_events)) == [CREATED, CREATED, OVERDUE]
    invoices.bulk_update([Invoice(pk=1, total=1), Invoice(pk=2, total=0)], ["total"])
    assert pop_event_keys(invoice_events) == [UPDATED]
    upsert_rows(Invoice, [Invoice(pk=1, total=2), Invoice(pk=2), Invoice(pk=3)], ["total"], ["pk"])
    assert sorted(invoice_events.summaries) == [("created", "3"), ("updated", "1")]


@on_all_databases
def test_soft_delete_and_restore_publish_events_and_purge_does_not(invoice_events):
    invoices.create()
    for change in ({"deleted_at": timezone.now()}, {"total": 1}, {"deleted_at": None}):
        invoices.update(**change)
    invoices.update(deleted_at=timezone.now())
    invoices.all().delete()
    invoices.create(deleted_at=timezone.now())
    assert pop_event_keys(invoice_events) == [CREATED, DELETED, CREATED, DELETED]


@on_all_databases
def test_delete_publishes_cascaded_rows_and_reset_foreign_keys(sent, track):
    track(Invoice, "invoice", fields={"clerk": "clerk"})
    track(Item, "item", fields={"role": "role"}, deleted_fields=["role"])
    payer, clerk = Customer.objects.create(), Customer.objects.create()
    invoice = invoices.create(customer=payer, clerk=clerk)
    items = [invoice.items.create(role=role) for role in "ab"]
    pop_event_keys(sent)
    clerk.delete()
    assert [(event.key, event.data["clerk"]) for event in sent.events] == [(UPDATED, None)]
    pop_event_keys(sent)
    assert Item.objects.filter(role="a").delete() == (1, {"shop.Item": 1})
    assert payer.delete()[0] == 3
    assert sorted((event.key, event.subject, event.data.get("role")) for event in sent.events) == [
        (DELETED, str(invoice.pk), None),
        *sorted(("item.deleted", str(item.pk), item.role) for item in items),
    ]


@on_all_databases
def test_row_updated_during_its_delete_publishes_only_deleted(sent, track):
    track(Invoice, "invoice", fields={"total": "total"}, deleted_fields=["total"])
    invoice = invoices.create(total=5)
    invoice.items.create(amount=5)
    pop_event_keys(sent)

    def reset_total(instance, **_):
        invoices.filter(pk=instance.invoice_id).update(total=0)

    post_delete.connect(reset_total, Item)
    try:
        invoice.delete()
    finally:
        post_delete.disconnect(reset_total, Item)
    assert [(event.key, event.data["total"]) for event in sent.events] == [(DELETED, "5")]
    assert not OutboxEvent.objects.exists()


@on_all_databases
def test_transaction_canceled_during_its_delete_keeps_operations(sent):
    row = create_transaction("PENDING")
    row.operations.create(type="DEBIT", amount=1)

    def cancel_transaction(instance, **_):
        Transaction.objects.filter(pk=instance.transaction_id).update(status="CANCELED")

    post_delete.connect(cancel_transaction, Operation)
    try:
        row.delete()
    finally:
        post_delete.disconnect(cancel_transaction, Operation)
    assert [(event.key, len(event.data["operations"])) for event in sent.events] == [
        ("transaction.canceled", 1)
    ]


@on_all_databases
def test_concurrent_writers_publish_each_event_once(invoice_events):
    pk = invoices.create().pk
    pop_event_keys(invoice_events)
    run_concurrently(*[lambda: invoices.update(state="late", total=1)] * 4)
    assert pop_event_keys(invoice_events) == [UPDATED, OVERDUE]
    run_concurrently(*[Invoice(pk=pk).delete for _ in range(4)])
    assert pop_event_keys(invoice_events) == [DELETED]


def test_row_inserted_after_lock_is_not_deleted_without_event(sent, track):
    track(Item, "item")
    invoice = invoices.create()
    invoice.items.create()

    def insert_before_delete(execute, statement, *rest):
        if statement.startswith("DELETE"):
            run_concurrently(invoice.items.create)
        return execute(statement, *rest)

    with connection.execute_wrapper(insert_before_delete):
        count, _ = Item.objects.all().delete()
    assert count == pop_event_keys(sent).count("item.deleted") == 2 - Item.objects.count()


def test_row_created_during_delete_is_not_deleted_without_event(invoice_events):
    def create_after_lock(execute, statement, *rest):
        result = execute(statement, *rest)
        if statement.endswith("FOR UPDATE") and not invoices.exists():
            run_concurrently(lambda: invoices.create(pk=5))
        return result

    with connection.execute_wrapper(create_after_lock):
        Invoice(pk=5).delete()
    expected = [CREATED] if invoices.exists() else [CREATED, DELETED]
    assert pop_event_keys(invoice_events) == expected


@contextmanager
def replace_delete_by_trigger(action):
    execute_sql(f"""
        CREATE FUNCTION keep() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        {action}; RETURN NULL; END $$;
        CREATE TRIGGER keep BEFORE DELETE ON shop_customer FOR EACH ROW EXECUTE FUNCTION keep()
    """)
    try:
        yield
    finally:
        execute_sql("DROP FUNCTION keep CASCADE")


@pytest.mark.parametrize("deleted", [Q(archived=True), None])
def test_delete_that_trigger_turns_into_update_publishes_soft_deletion(sent, track, deleted):
    track(Customer, "holder", deleted=deleted)
    row = Customer.objects.create()
    with replace_delete_by_trigger("UPDATE shop_customer SET archived = true WHERE id = OLD.id"):
        Customer.objects.all().delete()
        Customer.objects.all().delete()
    if deleted:  # Only then is it known that the purged row was deleted before.
        row.delete()
    assert [(event.key, event.data.get("deletionType")) for event in sent.events] == [
        ("holder.created", None),
        ("holder.deleted", "soft"),
    ]


def test_delete_that_trigger_cancels_publishes_nothing(sent, track):
    track(Customer, "holder", fields={"type": "kind"})
    row = Customer.objects.create()
    with replace_delete_by_trigger("NULL"):
        Customer.objects.all().delete()
        Customer.objects.get().delete()
        with transaction.atomic():
            Customer.objects.all().delete()
            Customer.objects.update(kind="NATURAL_PERSON")
    assert sent.summaries == [summarize_event("created", row), summarize_event("updated", row)]


def test_session_time_zone_change_publishes_no_update(sent, track):
    track(Payment, "payment", fields={"made": "made"})
    row = Payment.objects.create()
    with transaction.atomic():
        row.save()
        execute_sql("SET LOCAL TIME ZONE 'Asia/Tokyo'")
    assert sent.summaries == [summarize_event("created", row)]


@on_all_databases
def test_child_model_publishes_writes_through_parent_model(sent, track):
    track(Company, "company", fields={"email": "email", "register": "register"})
    Customer.objects.create()
    row = Company.objects.create()
    Customer.objects.update(email="through the parent")
    Company.objects.update(register="its own")
    Customer.objects.all().delete()
    assert sent.summaries == [
        summarize_event(name, row) for name in ("created", "updated", "updated", "deleted")
    ]


def test_two_resources_of_one_model_publish_only_enabled_events(sent, track):
    track(Invoice, "invoice", fields={"total": "total"}, facts={"updated": None, "deleted": None})
    track("shop.Invoice", "reminder", fields={"id": None, "text": "note"}, facts={"created": None})
    row = invoices.create()
    invoices.update(total=1, note="pay")
    invoices.all().delete()
    assert [(event.key, event.subject, event.data) for event in sent.events] == [
        (CREATED, str(row.pk), {"id": str(row.pk), "total": "0"}),
        ("reminder.updated", str(row.pk), {"text": "pay"}),
        ("reminder.deleted", str(row.pk), {}),
    ]


def test_suppressed_changes_are_not_published(invoice_events):
    with transaction.atomic():
        row = invoices.create()
        with suppress():
            invoices.update(state="late")
            row.delete()
    assert pop_event_keys(invoice_events) == [CREATED]


@on_all_databases
def test_autocommit_create_lists_related_rows_written_later(sent, track):
    fields = {"tags": "tags__name", "items": "items", "items.amount": "amount", "items.id": "pk"}
    track(Invoice, "invoice", fields=fields | {"money.total": "total", "details": "details"})
    row = invoices.create(details={"po": 7})
    row.tags.set([Tag.objects.create(name=name) for name in "ab"])
    item = row.items.create(amount=Decimal("1.50"))
    assert [event.data for event in sent.events] == [
        {
            "id": str(row.pk),
            "tags": ["a", "b"],
            "items": [{"amount": "1.5", "id": str(item.pk)}],
            "money": {"total": "0"},
            "details": {"po": 7},
        }
    ]
    invoices.create()
    assert (sent.events[1].data["tags"], sent.events[1].data["items"]) == ([], [])


def test_entity_reads_tenant_column_and_skips_transaction_hook(sent, track, configure):
    configure(STREAMING_PAYLOAD_HOOK=lambda payload: payload["amount"])
    track(Invoice, "invoice", fields={"tenantId": "note"})
    invoices.create(note="acme").delete()
    assert [(event.tenant_id, list(event.data)) for event in sent.events] == [("acme", ["id"])] * 2


@on_all_databases
def test_watch_publishes_raw_sql_changes(invoice_events):
    rows, pending = [invoices.create() for _ in range(4)], create_transaction("PENDING")
    pop_event_keys(invoice_events)
    with watch(invoices.exclude(pk=rows[3].pk)), watch(Transaction.objects.all()):
        execute_sql(f"UPDATE shop_invoice SET total = 3 WHERE id IN ({rows[0].pk}, {rows[3].pk})")
        execute_sql(f"DELETE FROM shop_invoice WHERE id = {rows[1].pk}")
        execute_sql("UPDATE ledger_transaction SET status = 'APPROVED'")
        invoices.filter(pk=rows[2].pk).delete()
    assert sorted(invoice_events.summaries) == sorted(
        [
            *(summarize_event("updated", rows[0]), summarize_event("committed", pending)),
            *(summarize_event("deleted", row) for row in rows[1:3]),
        ]
    )


def test_watch_rolls_back_on_error_and_rejects_untracked_model(invoice_events):
    invoices.create()
    pop_event_keys(invoice_events)
    with pytest.raises(ZeroDivisionError), watch(invoices.all()):
        execute_sql("UPDATE shop_invoice SET total = 3")
        raise ZeroDivisionError
    assert (pop_event_keys(invoice_events), invoices.get().total) == ([], 0)
    with pytest.raises(Exception, match=r"shop\.Tag: it is not tracked"), watch(Tag.objects.all()):
        pass


@parametrize_databases("postgresql", "sqlite")
def test_database_on_delete_rules_publish_events(sent, create_model, track):
    model = create_model(
        "Directory",
        parent=models.ForeignKey("self", models.DB_CASCADE, null=True, related_name="+"),
        link=models.ForeignKey("self", models.DB_SET_NULL, null=True, related_name="+"),
    )
    track(model, "directory", fields={"link": "link"})
    root = model.objects.create()
    leaf = model.objects.create(parent=model.objects.create(parent=root))
    linking = model.objects.create(link=leaf)
    pop_event_keys(sent)
    root.delete()
    assert sorted(sent.names) == ["deleted"] * 3 + ["updated"]
    assert summarize_event("updated", linking) in sent.summaries


@pytest.mark.slow
def test_large_delete_uses_batched_queries_and_bounded_memory(sent, track, configure):
    track(Item, "item", fields={"role": "role", "amount": "amount"})
    invoice = invoices.create()
    execute_sql(
        "INSERT INTO shop_item (invoice_id, role, amount, removed) "
        f"SELECT {invoice.pk}, 'payer', n, false FROM generate_series(1, 40000) n"
    )
    tracemalloc.start()
    with transaction.atomic(), CaptureQueriesContext(connection) as queries:
        assert Item.objects.all().delete()[0] == 40_000
        allocated_bytes, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert (allocated_bytes < 12 << 20, len(queries) < 200) == (True, True)
    assert len({event.subject for event in sent.events}) == 40_000
