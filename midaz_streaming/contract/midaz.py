"""The payloads of Midaz's events, as msgspec structs.

Consumers decode into these structs. The producer derives its keys, defaults and JSON Schema from
them, so a field's position is its wire order, and its default is what is published without a value.
"""

from collections.abc import Container
from datetime import datetime
from decimal import Decimal
from functools import cache
from typing import Annotated, Any
lazy from difflib import get_close_matches

import msgspec

from midaz_streaming.contract import payload
from midaz_streaming.contract.lifecycle import STATUS_AFTER
from midaz_streaming.contract.payload import (
    IfMissing,
    PayloadKeys,
    derive_payload_keys,
    get_annotation,
)

OptionalText = Annotated[str | None, IfMissing.OMIT]
OptionalDecimal = Annotated[Decimal | None, IfMissing.OMIT]
OptionalJson = Annotated[Any, payload.NON_EMPTY_JSON, IfMissing.OMIT]
TextList = Annotated[tuple[str, ...], payload.TEXT_LIST, IfMissing.OMIT]
Timestamp = Annotated[datetime | None, payload.WHOLE_SECONDS, IfMissing.FALLBACK]


class _Payload(msgspec.Struct, frozen=True, rename="camel"):
    """Decoding ignores unknown keys, because Midaz adds keys within a schema version."""


class Status(_Payload, frozen=True):
    code: str = ""
    description: str | None = None


class OperationStatus(Status, frozen=True):
    code: Annotated[str, payload.UPPERCASE_TEXT] = ""


class Amount(_Payload, frozen=True):
    value: Decimal | None = None


class Balance(_Payload, frozen=True):
    available: Decimal | None = None
    on_hold: Decimal | None = None
    version: int | None = None
    overdraft_used: Decimal = Decimal(0)


class Operation(_Payload, frozen=True):
    id: str = ""
    transaction_id: str = ""
    description: str = ""
    type: Annotated[str, payload.UPPERCASE_TEXT] = ""
    asset_code: str = ""
    chart_of_accounts: str = ""
    amount: Amount = Amount()
    balance: Balance = Balance()
    balance_after: Balance = Balance()
    status: OperationStatus = OperationStatus()
    account_id: str = ""
    account_alias: str = ""
    balance_key: str = ""
    balance_id: str = ""
    organization_id: str = ""
    ledger_id: str = ""
    route: str = ""
    balance_affected: bool = True
    direction: Annotated[OptionalText, payload.LOWERCASE_TEXT] = None
    route_id: OptionalText = None
    route_code: OptionalText = None
    route_description: OptionalText = None
    created_at: Annotated[datetime | None, IfMissing.FALLBACK] = None
    updated_at: Annotated[datetime | None, IfMissing.FALLBACK] = None
    deleted_at: datetime | None = None
    metadata: Annotated[dict[str, Any] | None, payload.OBJECT] = None


class Transaction(_Payload, frozen=True):
    id: str
    parent_transaction_id: OptionalText = None
    organization_id: str = ""
    ledger_id: str = ""
    status: Status = Status()
    amount: OptionalDecimal = None
    asset_code: str = ""
    chart_of_accounts_group_name: Annotated[str, IfMissing.OMIT] = ""
    description: Annotated[str, IfMissing.OMIT] = ""
    source: TextList = ()
    destination: TextList = ()
    route: Annotated[str, IfMissing.OMIT] = ""
    route_id: OptionalText = None
    operations: tuple[Operation, ...] = ()
    metadata: Annotated[dict[str, Any] | None, payload.NON_EMPTY_OBJECT, IfMissing.OMIT] = None
    fees_skipped: bool = False
    tracer_skipped: bool = False
    created_at: Timestamp = None
    updated_at: Timestamp = None


class GroupPart(_Payload, frozen=True):
    transaction_id: str = ""
    organization_id: str = ""
    ledger_id: str = ""
    role: str = ""
    status: str = ""


class TransactionGroup(_Payload, frozen=True):
    group_id: str = ""
    reverted_group_id: OptionalText = None
    status: str = ""
    asset_code: str = ""
    ledger_count: int = 0
    parts: tuple[GroupPart, ...] = ()
    occurred_at: Timestamp = None


class EntityStatus(_Payload, frozen=True):
    code: str = ""
    description: OptionalText = None


class Address(_Payload, frozen=True):
    line1: str = ""
    line2: str | None = None
    zip_code: str = ""
    city: str = ""
    state: str = ""
    country: str = ""
    description: OptionalText = None


class Organization(_Payload, frozen=True):
    id: str = ""
    parent_organization_id: str | None = None
    legal_name: str = ""
    doing_business_as: str | None = None
    legal_document: str = ""
    address: Address = Address()
    status: EntityStatus = EntityStatus()


class _InOrganization(_Payload, frozen=True):
    id: str = ""
    organization_id: str = ""


class _InLedger(_InOrganization, frozen=True):
    ledger_id: str = ""


class Ledger(_InOrganization, frozen=True):
    name: str = ""
    status: EntityStatus = EntityStatus()


class Account(_InLedger, frozen=True):
    name: str = ""
    asset_code: str = ""
    type: str = ""
    portfolio_id: str | None = None
    segment_id: str | None = None
    parent_account_id: str | None = None
    entity_id: str | None = None
    holder_id: str | None = None
    alias: str | None = None
    status: EntityStatus = EntityStatus()
    blocked: bool | None = None
    holder_check_skipped: bool = False


class AccountClosed(_InLedger, frozen=True):
    closed_at: Timestamp = None


class Asset(_InLedger, frozen=True):
    name: str = ""
    type: str = ""
    code: str = ""
    status: EntityStatus = EntityStatus()


class Portfolio(_InLedger, frozen=True):
    name: str = ""
    entity_id: OptionalText = None
    status: EntityStatus = EntityStatus()


class Segment(_InLedger, frozen=True):
    name: str = ""
    status: EntityStatus = EntityStatus()


class AccountRule(_Payload, frozen=True):
    rule_type: OptionalText = None
    valid_if: OptionalJson = None


class OperationRoute(_InLedger, frozen=True):
    title: str = ""
    description: OptionalText = None
    code: OptionalText = None
    operation_type: str = ""
    account: Annotated[AccountRule | None, IfMissing.OMIT] = None
    accounting_entries: OptionalJson = None


class TransactionRoute(_InLedger, frozen=True):
    title: str = ""
    description: OptionalText = None
    operation_route_ids: TextList = ()


class BalanceSettings(_Payload, frozen=True):
    balance_scope: OptionalText = None
    allow_overdraft: bool = False
    overdraft_limit_enabled: bool = False
    overdraft_limit: OptionalText = None


class AccountBalance(_InLedger, frozen=True):
    account_id: str = ""
    alias: OptionalText = None
    key: str = ""
    asset_code: str = ""
    account_type: OptionalText = None
    available: Decimal = Decimal(0)
    on_hold: Decimal = Decimal(0)
    allow_sending: bool = False
    allow_receiving: bool = False
    direction: OptionalText = None
    settings: Annotated[BalanceSettings | None, IfMissing.OMIT] = None


class BalanceChanged(_Payload, frozen=True):
    organization_id: str = ""
    ledger_id: str = ""
    account_id: str = ""
    balance_id: str = ""
    alias: OptionalText = None
    asset_code: str = ""
    balance_key: str = ""
    available: Decimal = Decimal(0)
    on_hold: Decimal = Decimal(0)
    version: int = 0
    reason: str = ""
    operation_type: str = ""
    direction: OptionalText = None
    amount: Decimal = Decimal(0)
    transaction_id: str = ""
    operation_id: str = ""
    occurred_at: Timestamp = None


class Overdraft(_Payload, frozen=True):
    balance_id: str = ""
    account_id: str = ""
    organization_id: str = ""
    ledger_id: str = ""
    asset_code: str = ""
    transaction_id: str = ""
    operation_id: str = ""
    action: str = ""
    amount: Decimal = Decimal(0)
    overdraft_balance: Decimal = Decimal(0)
    overdraft_limit: OptionalDecimal = None
    occurred_at: Timestamp = None


class FeePackage(_InLedger, frozen=True):
    segment_id: str | None = None
    transaction_route: str | None = None
    enable: bool = False


class FeeBillingPackage(_InLedger, frozen=True):
    type: str = ""
    pricing_model: str | None = None
    count_mode: str | None = None
    enable: bool = False


class FeeChargeApplied(_Payload, frozen=True):
    transaction_id: str = ""
    organization_id: str = ""
    ledger_id: str = ""
    fee_package_id: str = ""
    applied_at: Timestamp = None


class Holder(_InOrganization, frozen=True):
    type: str = ""
    external_id: str | None = None


class RelatedParty(_Payload, frozen=True):
    related_party_id: str = ""
    role: str = ""


class Instrument(_Payload, frozen=True):
    id: str = ""
    holder_id: str = ""
    organization_id: str = ""
    ledger_id: str = ""
    account_id: str = ""
    type: str = ""
    created_at: Timestamp = None
    updated_at: Timestamp = None
    related_parties: Annotated[tuple[RelatedParty, ...], IfMissing.NULL] = ()


class RelatedPartyDeleted(_Payload, frozen=True):
    instrument_id: str = ""
    holder_id: str = ""
    organization_id: str = ""
    related_party_id: str = ""
    deleted_at: Timestamp = None


class _Variant(msgspec.Struct, frozen=True):
    """A payload made of a struct's fields, restricted to `only` or `without`, and then `extra`."""

    base: type[msgspec.Struct]
    extra: tuple[str, ...]
    only: Container[str] | None = None
    without: Container[str] = ()


_EXTRA_FIELDS = {
    "created_at": (Timestamp, None),
    "updated_at": (Timestamp, None),
    "deleted_at": (Timestamp, None),
    "deletion_type": (str, ""),
    "change_type": (str, ""),
}
_BOTH_TIMES = ("created_at", "updated_at")
_SCOPE = ("id", "organization_id", "ledger_id")


def _define_resource(name: str, base: type[msgspec.Struct]) -> dict[str, _Variant]:
    """Return the usual three payloads of a resource. Later entries of the table replace some."""
    return {
        f"{name}.created": _Variant(base, _BOTH_TIMES),
        f"{name}.updated": _Variant(base, ("updated_at",)),
        f"{name}.deleted": _Variant(base, ("deleted_at",), only=_SCOPE),
    }


_DEFINITIONS: dict[str, type[msgspec.Struct] | _Variant] = {
    **dict.fromkeys(STATUS_AFTER, Transaction),
    "transaction_group.posted": TransactionGroup,
    "transaction_group.committed": TransactionGroup,
    "transaction_group.canceled": TransactionGroup,
    "transaction_group.reverted": TransactionGroup,
    **_define_resource("organization", Organization),
    "organization.updated": _Variant(Organization, ("updated_at",), without=["legal_document"]),
    **_define_resource("ledger", Ledger),
    **_define_resource("account", Account),
    "account.updated": _Variant(
        Account,
        ("updated_at",),
        only=[*_SCOPE, "name", "portfolio_id", "segment_id", "entity_id", "status", "blocked"],
    ),
    "account.deleted": _Variant(Account, ("deleted_at",), only=[*_SCOPE, "portfolio_id"]),
    "account.closed": AccountClosed,
    **_define_resource("asset", Asset),
    **_define_resource("portfolio", Portfolio),
    **_define_resource("segment", Segment),
    **_define_resource("operation_route", OperationRoute),
    **_define_resource("transaction_route", TransactionRoute),
    **_define_resource("fee_packages", FeePackage),
    "fee_packages.updated": _Variant(FeePackage, _BOTH_TIMES),
    **_define_resource("fee_billing_packages", FeeBillingPackage),
    "fee_billing_packages.updated": _Variant(FeeBillingPackage, _BOTH_TIMES),
    "fee_charge.applied": FeeChargeApplied,
    "holder.created": _Variant(Holder, _BOTH_TIMES),
    "holder.updated": _Variant(Holder, _BOTH_TIMES),
    "holder.deleted": _Variant(Holder, ("deletion_type", "deleted_at"), only=_SCOPE),
    "instrument.created": Instrument,
    "instrument.updated": Instrument,
    "instrument.deleted": _Variant(
        Instrument, ("deletion_type", "deleted_at"), only=["id", "holder_id", "organization_id"]
    ),
    "instrument.related_party_deleted": RelatedPartyDeleted,
    "balance.created": _Variant(AccountBalance, _BOTH_TIMES),
    "balance.deleted": _Variant(AccountBalance, ("deleted_at",), only=[*_SCOPE, "account_id"]),
    "balance.config_changed": _Variant(
        AccountBalance,
        ("change_type", "updated_at"),
        without=["asset_code", "account_type", "available", "on_hold"],
    ),
    "balance.changed": BalanceChanged,
    "balance.overdraft_drawn": Overdraft,
    "balance.overdraft_repaid": Overdraft,
    "balance.overdraft_cleared": Overdraft,
}
EVENT_KEYS = _DEFINITIONS.keys()

# The first group that a payload has is its subject.
_SUBJECT_KEYS = (
    ["id"],
    ["groupId"],
    ["transactionId", "operationId"],
    ["transactionId"],
    ["instrumentId"],
)


@cache
def get_payload_type(event_key: str) -> type[msgspec.Struct]:
    """Return the struct of one of `EVENT_KEYS`."""
    definition = _DEFINITIONS[event_key]
    if not isinstance(definition, _Variant):
        return definition
    fields = [
        (field.name, get_annotation(definition.base, field.name), field.default)
        for field in msgspec.structs.fields(definition.base)
        if field.name not in definition.without
        and (definition.only is None or field.name in definition.only)
    ]
    fields += [(name, *_EXTRA_FIELDS[name]) for name in definition.extra]
    class_name = event_key.title().replace(".", "").replace("_", "")
    return msgspec.defstruct(class_name, fields, bases=(_Payload,))


def get_payload_keys(event_key: str) -> PayloadKeys:
    """Return the keys of one of `EVENT_KEYS`."""
    return derive_payload_keys(get_payload_type(event_key))


def get_subject_keys(event_key: str) -> list[str]:
    """Return the payload keys whose values, joined by colons, are the event's subject."""
    if event_key not in EVENT_KEYS:
        return ["id"]
    keys = get_payload_keys(event_key)
    return next(names for names in _SUBJECT_KEYS if all(name in keys for name in names))


def list_event_names(resource: str) -> list[str]:
    """List the events that Midaz has for `resource`. It is empty for any other resource."""
    return [key.partition(".")[2] for key in EVENT_KEYS if key.startswith(f"{resource}.")]


def find_similar_event_key(event_key: str) -> str | None:
    """Return the key of Midaz's of which `event_key` is probably a misspelling."""
    matches = get_close_matches(event_key, EVENT_KEYS, n=1, cutoff=0.93)
    return matches[0] if matches and matches[0] != event_key else None
