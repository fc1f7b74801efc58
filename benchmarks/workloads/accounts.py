"""Writes to a tracked entity. Each `prepare_` function returns the call to time."""

from uuid import uuid4

from django.conf import settings
from django.db import connection
from django.db.models.signals import post_delete, post_save, pre_save
lazy from simple_history.utils import bulk_update_with_history

from benchmarks.workloads.payloads import build_account_payload
from benchmarks.workloads.publishers import publisher
from testproject.ledger.models import LEDGER, ORGANIZATION, Account


def _publish_instance(instance, created, **_):
    """The cheapest way to feed a peer: it trusts the instance, and treats any save as a change."""
    publisher.publish_event(str(instance.pk), build_account_payload(instance, created))


def _lock_stored_row(instance, **_):
    instance.previous_payload = None
    if not instance._state.adding:
        stored_row = Account.objects.select_for_update(no_key=True).get(pk=instance.pk)
        instance.previous_payload = build_account_payload(stored_row, created=False)


def _publish_stored_row(instance, created, **_):
    """With `_lock_stored_row`, this gives a peer our guarantee: only stored changes publish."""
    payload = build_account_payload(Account.objects.get(pk=instance.pk), created)
    if payload != instance.previous_payload:
        publisher.publish_event(str(instance.pk), payload)


if settings.CONTENDER == "jaiminho from memory":
    post_save.connect(_publish_instance, Account)
if settings.CONTENDER == "jaiminho":
    pre_save.connect(_lock_stored_row, Account)
    post_save.connect(_publish_stored_row, Account)


def _insert_accounts(row_count):
    """Insert rows by raw SQL, which no contender sees, and return their queryset."""
    alias = uuid4().hex
    with connection.cursor() as cursor:
        cursor.execute(
            """INSERT INTO ledger_account (id, organization_id, ledger_id, asset_code, created_at,
                updated_at, name, alias, type, status, blocked)
            SELECT gen_random_uuid(), %s, %s, 'BRL', now(), now(), 'Account ' || n, %s, 'deposit',
                'ACTIVE', false FROM generate_series(1, %s) n""",
            [ORGANIZATION, LEDGER, alias, row_count],
        )
        if row_count > 1:
            cursor.execute("ANALYZE ledger_account")
    return Account.objects.filter(alias=alias)


def _load_renamed_accounts(row_count):
    accounts = list(_insert_accounts(row_count))
    for account in accounts:
        account.name = uuid4().hex
    return accounts


def _create_account():
    return Account.objects.create(name="Savings", alias="@savings")


def prepare_create():
    return _create_account


def prepare_saves(row_count):
    accounts = _load_renamed_accounts(row_count)
    return lambda: [account.save() for account in accounts]


def prepare_update(row_count):
    queryset = _insert_accounts(row_count)
    return lambda: queryset.update(name="Renamed")


def prepare_bulk_update(row_count):
    accounts = _load_renamed_accounts(row_count)
    if settings.CONTENDER == "simple-history":
        return lambda: bulk_update_with_history(accounts, Account, ["name"], batch_size=500)
    return lambda: Account.objects.bulk_update(accounts, ["name"], batch_size=500)


def prepare_delete(row_count):
    return _insert_accounts(row_count).delete


def connect_delete_receiver():
    """With any receiver, Django loads the rows that it deletes."""
    post_delete.connect(lambda **_: None, Account, weak=False)


def create_sample_payloads():
    """Create and rename an account, and return the payloads that a peer would build."""
    account = _create_account()
    created_payload = build_account_payload(account, created=True)
    publisher.deliver_events()
    account.name = "Renamed"
    account.save()
    publisher.deliver_events()
    return [created_payload, build_account_payload(account, created=False)]
