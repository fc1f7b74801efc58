"""The writers: `python -m tests.chaos.writer JOB SEED [NUMBER...]`."""

import os
import random
import signal
import sys
import time
from contextlib import contextmanager, suppress
from decimal import Decimal
from uuid import UUID

import django
import time_machine
from django.core.signals import request_finished, request_started
from django.db import DatabaseError, Error, connection, transaction

# Lazy, because models can be imported only after `django.setup()`.
lazy from midaz_streaming import flush, tenant
lazy from testproject.ledger import services
lazy from testproject.ledger.models import Account, Holder, Transaction
lazy from tests.chaos.models import Invoice

NEXT_NUMBER_SQL = """
SELECT CASE WHEN last_value < max_number THEN nextval('chaos_numbers') END
FROM chaos_numbers, chaos_limit
"""
UPDATE_SQL = "UPDATE ledger_{} SET {} = %s WHERE id = %s"
COPY_SQL = """
INSERT INTO ledger_transaction SELECT (jsonb_populate_record(
    old, jsonb_build_object('id', gen_random_uuid(), 'status', %s::text, 'created_at', now())
)).* FROM ledger_transaction old WHERE id = %s
"""


def make_key(number):
    return UUID(int=number, version=4)


def make_customer_keys(number):
    """Return the keys of a holder and of its account."""
    return make_key(number + (1 << 40)), make_key(number + (2 << 40))


def has_operations(number):
    """The other transactions move no money, so that any write to their status is valid."""
    return number % 3 != 0


def kill_self():
    os.kill(os.getpid(), signal.SIGKILL)


@contextmanager
def simulate_request():
    request_started.send(None)
    try:
        # The run takes this lock exclusively to pause a process. A process that is paused for
        # longer than its heartbeat counts as dead, and its draft would rightly be finalized.
        with connection.cursor() as cursor:
            cursor.execute("SELECT pg_advisory_lock_shared(0)")
            yield
            cursor.execute("SELECT pg_advisory_unlock_shared(0)")
    finally:
        request_finished.send(None)


def post_in_autocommit(source, destination, amount, *, pause_seconds=0, crash=False, **fields):
    """Save a transaction and then its operations with no `atomic()`, as a serializer does.

    It is approved from the start, so no other writer adds operations to it.
    """
    row = Transaction.objects.create(
        status="APPROVED",
        route="autocommit",
        source=[source],
        destination=[destination],
        amount=amount,
        **fields,
    )
    time.sleep(pause_seconds)
    row.operations.create(type="DEBIT", account_alias=source, amount=amount)
    time.sleep(pause_seconds)
    if crash:
        kill_self()
    row.operations.create(type="CREDIT", account_alias=destination, amount=amount)


def post_in_request(*transfer, **options):
    with simulate_request():
        post_in_autocommit(*transfer, **options)


def generate_transfer(rng):
    source, destination = (f"@{index}" for index in rng.sample(range(200), 2))
    return source, destination, Decimal(rng.randrange(1, 100_000)) / 100


def create_transaction(number, rng):
    if has_operations(number):
        create = rng.choice([services.post, services.hold, services.hold, post_in_request])
        create(*generate_transfer(rng), id=make_key(number))
    else:
        row = Transaction(id=make_key(number), amount=1, status=rng.choice(["PENDING", "APPROVED"]))
        Transaction.objects.bulk_create([row], ignore_conflicts=True)


def change_transaction(number, rng):
    key = make_key(number)
    status = rng.choice(["APPROVED", "CANCELED"])
    rows = Transaction.objects
    if has_operations(number):
        with suppress(services.Refused, Transaction.DoesNotExist), transaction.atomic():
            rng.choice([services.commit, services.cancel, services.revert])(key)
            transaction.set_rollback(rng.random() < 0.1)
    elif stale_row := rows.filter(pk=key).first():
        stale_row.status = status
        writes = [
            stale_row.save,
            lambda: rows.filter(pk=key, status="PENDING").update(status=status),
            lambda: rows.bulk_update([stale_row], ["status"]),
            lambda: rows.bulk_create(
                [stale_row], update_conflicts=True, update_fields=["status"], unique_fields=["pk"]
            ),
        ]
        rng.choice(writes)()


def create_customer(number):
    holder_key, account_key = make_customer_keys(number)
    with transaction.atomic():
        Holder.objects.create(id=holder_key, crm_id="a")
        Account.objects.create(id=account_key, holder_id=holder_key, name="a")


def change_customer(number, rng):
    """Write values that are often the stored ones, through instances that are often stale."""
    holder_key, account_key = make_customer_keys(number)
    holders = Holder.objects.filter(pk=holder_key)
    accounts = Account.objects.filter(pk=account_key)
    value = rng.choice("abc")
    stale_holder = Holder(id=holder_key, crm_id=value, archived=rng.random() < 0.3)
    updates = [
        lambda: stale_holder.save(update_fields=["crm_id", "archived"]),
        lambda: Account(id=account_key, name=value).save(update_fields=["name"]),
        lambda: holders.update(crm_id=value),
        lambda: holders.update(archived=True),
        lambda: holders.update(name=value),  # This column is not published.
        lambda: accounts.update(name=value),
    ]
    with suppress(DatabaseError):  # A save finds that the row was deleted.
        rng.choice([*updates, *updates, accounts.delete, holders.delete])()


def write_next_number(number, rng):
    with tenant(number % 8):
        create_transaction(number, rng)
    # There are few targets, so that writers collide.
    target_number = max(1, number - number % 4 - rng.randrange(2))
    with tenant(target_number % 8):
        change_transaction(target_number, rng)
    customer_number = number // 8
    with tenant(customer_number % 8):
        if number % 8:
            change_customer(customer_number, rng)
        else:
            create_customer(customer_number)


@contextmanager
def claim_next_number():
    """Yield a number, or `None` at the limit and during `Deployment.suspend_writers`."""
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_try_advisory_lock_shared(1)")
        if not cursor.fetchone()[0]:
            flush(1)  # A transaction without operations would stay a draft for a minute.
            yield None
            return
        cursor.execute(NEXT_NUMBER_SQL)
        yield cursor.fetchone()[0]
        cursor.execute("SELECT pg_advisory_unlock_shared(1)")


def write_until_done(rng, transaction_count):
    """Create transactions, and race other writers to change the newest, until there are enough."""
    originals = Transaction.objects.filter(parent_transaction=None)
    while True:
        try:
            with claim_next_number() as number:
                if number is None:
                    time.sleep(0.05)
                elif number > transaction_count and originals.count() >= transaction_count:
                    return
                else:
                    write_next_number(number, rng)
        except Error:
            connection.close()
            time.sleep(0.2)


def post_and_crash(rng):
    post_in_request(*generate_transfer(rng), crash=True)


def post_from_pausing_script(rng):
    post_in_autocommit(*generate_transfer(rng), pause_seconds=4)


def post_with_skewed_clock(rng, clock_offset):
    with time_machine.travel(time.time() + clock_offset):
        metadata = {"clockOffset": clock_offset}
        post_in_request(*generate_transfer(rng), pause_seconds=4, metadata=metadata)


def update_invoice(rng, number):
    invoice, _ = Invoice.objects.get_or_create(id=UUID(int=number), defaults={"name": "first"})
    while True:
        invoice.name = str(rng.getrandbits(64))
        invoice.save()
        time.sleep(0.2)


def write_backlog_and_crash(rng):
    """Leave the poller two events for each of many transactions."""
    rows = [Transaction(amount=rng.randrange(1, 1000), status="APPROVED") for _ in range(120)]
    with transaction.atomic():
        Transaction.objects.bulk_create(rows)
    with transaction.atomic():
        Transaction.objects.filter(pk__in=[row.pk for row in rows]).update(status="CANCELED")
    kill_self()


def write_by_sql(rng, statement_count):
    """Write as another program would. No event can undo a movement of money, so it makes none."""
    with connection.cursor() as cursor:
        for _ in range(statement_count):
            cursor.execute("SELECT last_value FROM chaos_numbers")
            number = rng.randrange(cursor.fetchone()[0] // 3) * 3
            holder_key, account_key = make_customer_keys(number // 8)
            status = rng.choice(["APPROVED", "CANCELED"])
            statements = [
                (COPY_SQL, status, make_key(number)),
                (UPDATE_SQL.format("transaction", "status"), status, make_key(number)),
                (UPDATE_SQL.format("holder", "crm_id"), rng.choice("abc"), holder_key),
                (UPDATE_SQL.format("holder", "archived"), rng.random() < 0.5, holder_key),
                (UPDATE_SQL.format("account", "name"), rng.choice("abc"), account_key),
                ("DELETE FROM ledger_account WHERE id = %s", account_key),
            ]
            statement, *params = rng.choice(statements)
            cursor.execute(statement, params)
            time.sleep(0.005)


if __name__ == "__main__":
    django.setup()
    job_name, seed, *numbers = sys.argv[1:]
    globals()[job_name](random.Random(seed), *map(int, numbers))
