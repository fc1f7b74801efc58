"""The Midaz payloads, built by hand as a user of another library would build them."""

from datetime import UTC, datetime


def _format_decimal(value):
    text = format(value, "f")
    return text.rstrip("0").rstrip(".") if "." in text else text


def _format_time(value):
    return value.isoformat(timespec="microseconds")[:-6].rstrip("0").rstrip(".") + "Z"


def _build_balance(available, on_hold, version):
    return {
        "available": _format_decimal(available),
        "onHold": _format_decimal(on_hold),
        "version": version,
        "overdraftUsed": "0",
    }


def _build_operation(row):
    return {
        "id": str(row.id),
        "transactionId": str(row.transaction_id),
        "description": row.description,
        "type": row.type,
        "assetCode": row.asset_code,
        "chartOfAccounts": "",
        "amount": {"value": _format_decimal(row.amount)},
        "balance": _build_balance(row.balance_available, row.balance_on_hold, row.balance_version),
        "balanceAfter": _build_balance(
            row.balance_after_available, row.balance_after_on_hold, row.balance_after_version
        ),
        "status": {"code": "", "description": None},
        "accountId": str(row.account_id),
        "accountAlias": row.account_alias,
        "balanceKey": row.balance_key,
        "balanceId": str(row.balance_id),
        "organizationId": str(row.organization_id),
        "ledgerId": str(row.ledger_id),
        "route": "",
        "balanceAffected": True,
        "direction": row.direction,
        "createdAt": _format_time(row.created_at),
        "updatedAt": _format_time(row.updated_at),
        "deletedAt": None,
        "metadata": row.metadata,
    }


def build_transaction_payload(row, operations):
    parent = (
        {"parentTransactionId": str(row.parent_transaction_id)} if row.parent_transaction_id else {}
    )
    return {
        "id": str(row.id),
        **parent,
        "organizationId": str(row.organization_id),
        "ledgerId": str(row.ledger_id),
        "status": {"code": row.status, "description": row.status_description},
        "amount": _format_decimal(row.amount),
        "assetCode": row.asset_code,
        "description": row.description,
        "source": row.source,
        "destination": row.destination,
        "operations": [_build_operation(operation) for operation in operations],
        "metadata": row.metadata,
        "feesSkipped": False,
        "tracerSkipped": False,
        "createdAt": row.created_at.isoformat()[:19] + "Z",
        "updatedAt": row.updated_at.isoformat()[:19] + "Z",
    }


def build_account_payload(row, created):
    mutable_keys = {
        "id": str(row.id),
        "organizationId": str(row.organization_id),
        "ledgerId": str(row.ledger_id),
        "name": row.name,
        "portfolioId": None,
        "segmentId": None,
        "entityId": None,
        "status": {"code": row.status},
        "blocked": row.blocked,
        "updatedAt": row.updated_at.isoformat()[:19] + "Z",
    }
    if not created:
        return mutable_keys
    return mutable_keys | {
        "assetCode": row.asset_code,
        "type": row.type,
        "parentAccountId": None,
        "holderId": row.holder_id and str(row.holder_id),
        "alias": row.alias,
        "holderCheckSkipped": False,
        "createdAt": row.created_at.isoformat()[:19] + "Z",
    }


def build_payment_payload(payment, lines):
    """The payload of the small model, in which most keys have their default value."""
    now = datetime.now(UTC).isoformat()[:19] + "Z"
    balance = {"available": None, "onHold": None, "version": None, "overdraftUsed": "0"}
    operations = [
        {
            "id": str(line.pk),
            "transactionId": str(payment.pk),
            "description": "",
            "type": line.type,
            "assetCode": "",
            "chartOfAccounts": "",
            "amount": {"value": _format_decimal(line.amount)},
            "balance": balance,
            "balanceAfter": balance,
            "status": {"code": "", "description": None},
            "accountId": "",
            "accountAlias": line.account_alias,
            "balanceKey": "",
            "balanceId": "",
            "organizationId": "",
            "ledgerId": "",
            "route": "",
            "balanceAffected": True,
            "createdAt": now,
            "updatedAt": now,
            "deletedAt": None,
            "metadata": None,
        }
        for line in lines
    ]
    return {
        "id": str(payment.pk),
        "organizationId": "",
        "ledgerId": "",
        "status": {"code": payment.status, "description": None},
        "amount": _format_decimal(payment.amount),
        "assetCode": payment.asset_code,
        "operations": operations,
        "feesSkipped": False,
        "tracerSkipped": False,
        "createdAt": now,
        "updatedAt": now,
    }
