"""A write that deliberately has no event leaves an entry in the event log."""

from django.core import serializers
from django.db import transaction

from midaz_streaming import publish, suppress
from midaz_streaming.models import EntryKind, EventLogEntry
from testproject.ledger.models import Transaction
from tests.apps.shop.models import Invoice
from tests.support import create_transaction, run_command
from tests.writes import execute_sql, on_each_vendor


def list_entries(kind):
    entries = EventLogEntry.objects.filter(kind=kind).order_by("sequence")
    return list(entries.values_list("event_key", "subject"))


@on_each_vendor
def test_each_suppressed_event_has_an_entry(sent, track):
    track(Invoice, "invoice", fields={"total": "total", "amounts": "items__amount"})
    with suppress():
        invoice = Invoice.objects.create(pk=1)
        invoice.items.create()
        Invoice.objects.update(total=1)
        Invoice.objects.update(total=1)
        invoice.delete()
    assert sent.summaries == []
    assert sorted(list_entries(EntryKind.SUPPRESSED)) == [
        (f"invoice.{name}", "1") for name in ("created", "deleted", "updated", "updated")
    ]


def test_fixture_has_an_entry_and_runs_no_payload_hook(sent, configure, tmp_path):
    row = create_transaction()
    (tmp_path / "rows.json").write_text(serializers.serialize("json", [row]))
    Transaction.objects.all().delete()
    sent.clear()
    configure(STREAMING_PAYLOAD_HOOK=lambda payload: publish("order.placed", {}))
    run_command("loaddata", tmp_path / "rows.json")
    assert sent.summaries == []
    assert list_entries(EntryKind.SUPPRESSED) == [("transaction.posted", str(row.pk))]


@on_each_vendor
def test_transaction_created_as_canceled_has_an_entry_unless_rolled_back(sent):
    row = create_transaction("CANCELED")
    create_transaction("PENDING")
    with transaction.atomic():
        create_transaction("CANCELED")
        transaction.set_rollback(True)
    assert sent.summaries == []
    assert list_entries(EntryKind.CANCELED) == [("transaction.canceled", str(row.pk))]


@on_each_vendor
def test_entries_and_events_of_one_commit_keep_their_order(sent):
    with transaction.atomic():
        create_transaction("CANCELED")
        Transaction.objects.update(status="APPROVED")
        with suppress():
            Transaction.objects.update(status="CANCELED")
    assert sent.names == ["committed"]
    kinds = EventLogEntry.objects.order_by("sequence").values_list("kind", flat=True)
    assert list(kinds) == [EntryKind.CANCELED, EntryKind.DELIVERED, EntryKind.SUPPRESSED]


def test_suppressed_write_succeeds_before_the_event_log_is_migrated(sent, caplog):
    table = EventLogEntry._meta.db_table
    execute_sql(f"ALTER TABLE {table} RENAME TO not_migrated")
    try:
        with suppress():
            create_transaction()
    finally:
        execute_sql(f"ALTER TABLE not_migrated RENAME TO {table}")
    assert Transaction.objects.exists()
    assert "The event log was not written" in caplog.text
