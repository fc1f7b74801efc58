"""Every ORM method that can approve a row, and other helpers that act as a project does."""

from collections.abc import Callable
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from uuid import uuid4

import pytest
from django.db import connection, transaction

from midaz_streaming.models import OutboxEvent
from testproject.ledger.models import Transaction
from tests.support import parametrize_databases

INSERTS = ("create", "get_or_create", "bulk_create", "ignore_conflicts")
CHANGES = ("save", "update", "bulk_update", "update_or_create", "update_conflicts")


def parametrize_write_methods(*ways):
    return pytest.mark.parametrize("way", ways)


with_all_write_methods = parametrize_write_methods(*INSERTS, *CHANGES)
with_main_write_methods = parametrize_write_methods("create", "save", "update", "bulk_create")
on_each_vendor = parametrize_databases("postgresql", "sqlite", "mariadb", "mysql")
in_and_out_of_atomic = pytest.mark.parametrize(
    "block", [transaction.atomic, nullcontext], ids=["atomic", "autocommit"]
)


@dataclass
class Approval:
    """A write that is yet to be made, and the summary of its expected event."""

    write: Callable
    row: object
    summary: tuple

    @property
    def stored(self):
        return type(self.row).objects.filter(pk=self.row.pk, status="APPROVED").exists()


def prepare_approval(way, model=Transaction, pk=None, **fields):
    """Store the pending row that this way needs, if any. The key is a UUID unless it is given."""
    fields = {"id": (pk := pk or uuid4()), "amount": 1} | fields
    rows, approved = model.objects, {"status": "APPROVED"}
    if way in CHANGES:
        rows.create(status="PENDING", **fields)
    row = model(pk=pk, **fields, **approved)
    if way in ("save", "bulk_update"):
        row = rows.get(pk=pk)
        row.status = "APPROVED"
    writes = {
        "create": lambda: rows.create(**fields, **approved),
        "get_or_create": lambda: rows.get_or_create(id=pk, defaults=fields | approved),
        "bulk_create": lambda: rows.bulk_create([row]),
        "ignore_conflicts": lambda: rows.bulk_create([row], ignore_conflicts=True),
        "save": row.save,
        "update": lambda: rows.filter(pk=pk).update(**approved),
        "bulk_update": lambda: rows.bulk_update([row], ["status"]),
        "update_or_create": lambda: rows.update_or_create(pk=pk, defaults=approved),
        "update_conflicts": lambda: rows.bulk_create([row], **build_upsert_options()),
    }
    return Approval(writes[way], row, ("committed" if way in CHANGES else "posted", str(pk)))


def build_upsert_options(unique="pk"):
    target = connection.features.supports_update_conflicts_with_target
    return {
        "update_conflicts": True,
        "update_fields": ["status"],
        "unique_fields": [unique] if target else None,
    }


@contextmanager
def connect_receiver(signal, receiver, sender=Transaction):
    signal.connect(receiver, sender=sender)
    try:
        yield
    finally:
        signal.disconnect(receiver, sender=sender)


def execute_sql(statement, params=None):
    with connection.cursor() as cursor:
        cursor.execute(statement, params)
        return list(cursor.fetchall()) if cursor.description else None


def list_parked_events():
    return list(OutboxEvent.objects.exclude(reason="").order_by("id"))


def list_park_reasons():
    return [row.reason for row in list_parked_events()]


def get_operation_amounts(event):
    """The amounts of the operations in an event or a Kafka record."""
    return sorted(int(operation["amount"]["value"]) for operation in event.data["operations"])


def create_operations(row, *values):
    for value in values:
        row.operations.create(amount=value)
