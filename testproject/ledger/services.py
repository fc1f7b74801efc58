"""The ledger's rules. Lifecycle events need no code here: saving is enough.

A balance is created on first use, and may be negative.
"""

from django.db import transaction

from midaz_streaming import publish
from testproject.ledger.models import Account, Balance, Operation, Transaction

Status, Type = Transaction.Status, Operation.Type
FEES = "@fees"


class Refused(Exception):
    """The request violates a rule of the ledger."""


@transaction.atomic
def post(source, destination, amount, *, fee=0, **details):
    entry = _create_transaction(Status.APPROVED, source, destination, amount, **details)
    legs = [(Type.DEBIT, source, amount + fee), (Type.CREDIT, destination, amount)]
    _apply_legs(entry, [*legs, (Type.CREDIT, FEES, fee)] if fee else legs)
    if fee:
        entry.fees.create(amount=fee, asset_code=entry.asset_code)
    return entry


@transaction.atomic
def hold(source, destination, amount, **details):
    entry = _create_transaction(Status.PENDING, source, destination, amount, **details)
    _apply_legs(entry, [(Type.ON_HOLD, source, amount)])
    return entry


@transaction.atomic
def commit(pk):
    entry = _settle_pending(pk, Status.APPROVED)
    [source], [destination], amount = entry.source, entry.destination, entry.amount
    _apply_legs(
        entry,
        [
            (Type.RELEASE, source, amount),
            (Type.DEBIT, source, amount),
            (Type.CREDIT, destination, amount),
        ],
    )
    return entry


@transaction.atomic
def cancel(pk):
    entry = _settle_pending(pk, Status.CANCELED)
    _apply_legs(entry, [(Type.RELEASE, entry.source[0], entry.amount)])
    return entry


@transaction.atomic
def revert(pk):
    original = Transaction.objects.select_for_update().get(pk=pk)
    if original.status != Status.APPROVED or original.parent_transaction_id:
        raise Refused("Only an approved transaction that is no reversal can be reverted.")
    if original.reversals.exists():
        raise Refused("The transaction is reverted already.")
    entry = _create_transaction(
        Status.APPROVED,
        original.destination[0],
        original.source[0],
        original.amount,
        asset_code=original.asset_code,
        parent_transaction=original,
    )
    opposite = {Type.DEBIT: Type.CREDIT, Type.CREDIT: Type.DEBIT}
    operations = original.operations.filter(type__in=opposite).order_by("-created_at")
    _apply_legs(entry, [(opposite[row.type], row.account_alias, row.amount) for row in operations])
    return entry


@transaction.atomic
def configure_balance(alias, asset_code, *, allow_sending):
    balance = _lock_balances([alias], asset_code)[alias]
    if balance.allow_sending != allow_sending:
        balance.allow_sending = allow_sending
        balance.save()
        changed = {
            "id": balance.id,
            "organizationId": balance.organization_id,
            "ledgerId": balance.ledger_id,
            "accountId": balance.account_id,
            "alias": alias,
            "key": "default",
            "allowSending": allow_sending,
            "allowReceiving": True,
            "changeType": "settings_updated",
            "updatedAt": balance.updated_at.replace(microsecond=0),
        }
        publish("balance.config_changed", changed, subject=balance.id)
    return balance


def _create_transaction(status, source, destination, amount, **details):
    return Transaction.objects.create(
        status=status,
        status_description=status,
        source=[source],
        destination=[destination],
        amount=amount,
        **details,
    )


def _settle_pending(pk, status):
    entry = Transaction.objects.select_for_update().get(pk=pk)
    if entry.status != Status.PENDING:
        raise Refused(f"The transaction is {entry.status}, not PENDING.")
    entry.status = entry.status_description = status
    entry.save()
    return entry


def _lock_balances(aliases, asset_code):
    """Lock in alias order, so that two transfers can't deadlock."""
    rows = Balance.objects.select_for_update()
    return {
        alias: rows.get_or_create(alias=alias, asset_code=asset_code)[0]
        for alias in sorted(set(aliases))
    }


def _apply_legs(entry, legs):
    balances = _lock_balances([alias for _, alias, _ in legs], entry.asset_code)
    blocked_accounts = Account.objects.filter(alias__in=balances, blocked=True)
    blocked_aliases = set(blocked_accounts.values_list("alias", flat=True))
    for kind, alias, amount in legs:
        balance = balances[alias]
        is_outgoing = kind in (Type.DEBIT, Type.ON_HOLD)
        if is_outgoing and alias in blocked_aliases:
            raise Refused(f"{alias} is blocked.")
        if is_outgoing and not balance.allow_sending:
            raise Refused(f"{alias} may not send.")
        before = {
            "balance_available": balance.available,
            "balance_on_hold": balance.on_hold,
            "balance_version": balance.version,
        }
        balance.available += -amount if is_outgoing else amount
        balance.on_hold += {Type.ON_HOLD: amount, Type.RELEASE: -amount}.get(kind, 0)
        balance.version += 1
        entry.operations.create(
            type=kind,
            direction="debit" if is_outgoing else "credit",
            amount=amount,
            asset_code=entry.asset_code,
            description=entry.description,
            account_id=balance.account_id,
            account_alias=alias,
            balance_id=balance.id,
            balance_after_available=balance.available,
            balance_after_on_hold=balance.on_hold,
            balance_after_version=balance.version,
            **before,
        )
    for balance in balances.values():
        balance.save()
