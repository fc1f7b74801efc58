"""The ledger's tracked models, custom events and handlers. Imported at start-up."""

from django.db.models import F, Q

from midaz_streaming import Event, handler, register, track
from testproject.ledger.models import Account, Fee, Holder, Position

track(Account, "account")
track(Holder, "holder", fields={"externalId": "crm_id"}, deleted=Q(archived=True))
track(Fee, "fee_charge", fields={"appliedAt": "created_at"}, facts={"applied": Q()})
register("balance.config_changed")


@handler("transaction.posted", "transaction.committed", "transaction.reverted", source="ledger")
def update_positions(event: Event) -> None:
    """Adding is safe here, because each event is handled exactly once."""
    for operation in sorted(event.transaction.operations, key=lambda row: row.account_alias):
        if sign := {"CREDIT": 1, "DEBIT": -1}.get(operation.type):
            account = {"alias": operation.account_alias, "asset_code": operation.asset_code}
            Position.objects.get_or_create(**account)
            Position.objects.filter(**account).update(
                total=F("total") + sign * operation.amount.value
            )
