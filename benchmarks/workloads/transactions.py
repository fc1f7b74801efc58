"""Writes to the test project's ledger. Each `prepare_` function returns the call to time."""

import random
from decimal import Decimal
from functools import cache
from uuid import uuid4

from django.db import connection, transaction
from django.utils import timezone

from benchmarks.workloads.payloads import build_transaction_payload
from benchmarks.workloads.publishers import publisher
from testproject.ledger.models import Operation, Position, Transaction
lazy from midaz_streaming import watch

rng = random.Random(1)


def build_entry(status="APPROVED", operation_count=2, **fields):
    """Return an entry: an unsaved transaction and the list of its operations."""
    amount = Decimal(rng.randrange(1, 10**6)) / 100
    source, destination = (f"@account-{rng.randrange(10**5)}" for _ in range(2))
    row = Transaction(
        status=status,
        status_description=status,
        amount=amount,
        description=f"Order {rng.randrange(10**9)}",
        source=[source],
        destination=[destination],
        metadata={"order": uuid4().hex, "attempt": 1},
        **fields,
    )
    operations = []
    for index in range(operation_count):
        operation_type, alias = ("CREDIT", destination) if index % 2 else ("DEBIT", source)
        balance = Decimal(rng.randrange(10**8)) / 100
        version = rng.randrange(1000)
        operations.append(
            Operation(
                transaction=row,
                type=operation_type,
                direction=operation_type.lower(),
                amount=amount,
                description=row.description,
                account_id=uuid4(),
                account_alias=alias,
                balance_id=uuid4(),
                balance_available=balance,
                balance_on_hold=Decimal(0),
                balance_version=version,
                balance_after_available=balance + amount,
                balance_after_on_hold=Decimal(0),
                balance_after_version=version + 1,
            )
        )
    return row, operations


def save_entry(row, operations):
    for instance in (row, *operations):
        instance.save()
    if row.status == "APPROVED":
        publisher.publish_transaction(row, operations)


def insert_entries(entries):
    Transaction.objects.bulk_create([row for row, _ in entries], batch_size=1000)
    Operation.objects.bulk_create(
        [operation for _, operations in entries for operation in operations], batch_size=1000
    )


def insert_entry(status):
    entry = build_entry(status)
    insert_entries([entry])
    return entry


def publish_approvals(entries):
    for row, operations in entries:
        row.status = "APPROVED"
        publisher.publish_transaction(row, operations)


def prepare_post():
    entry = build_entry()
    return lambda: save_entry(*entry)


def prepare_post_in_autocommit():
    """The same write, which `measure_writes` runs in a request and not in `atomic()`."""
    return prepare_post()


def prepare_post_and_disconnect():
    """A request under Django's default `CONN_MAX_AGE`, which opens a connection for each."""
    entry = build_entry()

    def post_and_disconnect():
        save_entry(*entry)
        transaction.on_commit(connection.close)

    return post_and_disconnect


def prepare_pending_post():
    entry = build_entry("PENDING")
    return lambda: save_entry(*entry)


def prepare_reversal():
    original, _ = insert_entry("NOTED")
    entry = build_entry(parent_transaction=original)
    return lambda: save_entry(*entry)


def prepare_commit_by_save():
    row, operations = insert_entry("PENDING")
    row.status = "APPROVED"

    def commit_by_save():
        row.save()
        publisher.publish_transaction(row, operations)

    return commit_by_save


def prepare_commit_by_update():
    row, operations = insert_entry("PENDING")
    pending_rows = Transaction.objects.filter(pk=row.pk, status="PENDING")
    return _prepare_update(pending_rows, [(row, operations)])


def prepare_many_operations(operation_count):
    return _prepare_insert([build_entry(operation_count=operation_count)])


def prepare_many_saves(entry_count):
    entries = [build_entry() for _ in range(entry_count)]
    return lambda: [save_entry(*entry) for entry in entries]


def prepare_bulk_create(entry_count):
    return _prepare_insert([build_entry() for _ in range(entry_count)])


def prepare_bulk_update(entry_count):
    """Approve the same rows in each turn. Raw SQL, which no contender sees, resets them."""
    entries = _get_pending_entries(entry_count)
    with connection.cursor() as cursor:
        cursor.execute(
            "UPDATE ledger_transaction SET status = 'PENDING' WHERE id = ANY(%s)",
            [[row.pk for row, _ in entries]],
        )
        cursor.execute("VACUUM ANALYZE ledger_transaction, ledger_operation")
    return _prepare_update(Transaction.objects.filter(status="PENDING"), entries)


def prepare_update_by_keys(entry_count):
    rows = Transaction.objects.filter(pk__in=_insert_pending_rows(entry_count))
    return lambda: rows.update(status="APPROVED")


def prepare_watched_sql(entry_count):
    keys = _insert_pending_rows(entry_count)
    rows = Transaction.objects.filter(pk__in=keys)

    def approve_by_sql():
        with watch(rows), connection.cursor() as cursor:
            cursor.execute(
                "UPDATE ledger_transaction SET status = 'APPROVED' WHERE id = ANY(%s)", [keys]
            )

    return approve_by_sql


def prepare_custom_event():
    data = {"transactionId": str(uuid4()), "amount": "0.25"}

    def save_and_publish():
        Position(alias=uuid4().hex).save()
        publisher.publish_event(data["transactionId"], data)

    return save_and_publish


def prepare_events_of_one_subject(event_count):
    return lambda: [publisher.publish_event("one", {"n": index}) for index in range(event_count)]


def prepare_peer_backlog(event_count):
    """Publish full payloads through a peer, with no ledger rows to insert."""
    payloads = []
    for _ in range(event_count):
        row, operations = build_entry()
        for instance in (row, *operations):
            instance.created_at = instance.updated_at = timezone.now()
        payloads.append(build_transaction_payload(row, operations))
    return lambda: [publisher.publish_event(payload["id"], payload) for payload in payloads]


def prepare_untracked_save():
    return Position(alias=uuid4().hex).save


def create_sample_payloads(entry_count):
    """Store and publish transactions, and return the payloads that a peer would build."""
    entries = [build_entry() for _ in range(entry_count)]
    with transaction.atomic():
        insert_entries(entries)
    publisher.deliver_events()
    return [build_transaction_payload(*entry) for entry in entries]


def _prepare_insert(entries):
    def insert_and_publish():
        insert_entries(entries)
        publish_approvals(entries)

    return insert_and_publish


def _prepare_update(pending_rows, entries):
    def update_and_publish():
        pending_rows.update(status="APPROVED")
        publish_approvals(entries)

    return update_and_publish


def _insert_pending_rows(entry_count):
    entries = [build_entry("PENDING") for _ in range(entry_count)]
    insert_entries(entries)
    return [row.pk for row, _ in entries]


@cache
def _get_pending_entries(entry_count):
    entries = [build_entry("PENDING") for _ in range(entry_count)]
    insert_entries(entries)
    return entries
