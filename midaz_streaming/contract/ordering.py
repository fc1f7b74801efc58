"""The ordering key: events that share one arrive in commit order.

It is a transaction with its reversals, or else the triple (tenant, resource, subject).
"""

from contextlib import suppress
from hashlib import blake2b
from typing import NamedTuple

import msgspec

from midaz_streaming.contract.event import Event
from midaz_streaming.contract.lifecycle import STATUS_AFTER

TRANSACTION_RESOURCE = "transaction"


class OrderingKey(NamedTuple):
    """The ordering key of an event that was read from a topic."""

    tenant: str
    resource: str
    subject: str


class _Reversal(msgspec.Struct, rename="camel"):
    parent_transaction_id: str | int | None = None


_decode_reversal = msgspec.json.Decoder(_Reversal).decode


def get_resource(event_key: str) -> str:
    """Return the resource of `event_key`, such as `invoice` for `invoice.created`."""
    return event_key.partition(".")[0]


def list_ordering_keys(event: Event) -> tuple[OrderingKey, ...]:
    """Return the key of `event` and, for a reversal, that of the transaction that it reverses.

    An event without a subject has a key of its own.
    """
    event_key = event.key
    own_key = OrderingKey(event.tenant_id, get_resource(event_key), event.subject or event.id)
    if event_key in STATUS_AFTER and b'"parentTransactionId"' in event.body:
        with suppress(ValueError, RecursionError):
            parent_id = _decode_reversal(event.body).parent_transaction_id
            if parent_id and str(parent_id) != own_key.subject:
                return own_key, own_key._replace(subject=str(parent_id))
    return (own_key,)


def hash_ordering_key(resource: str, subject: str, *, schema: str = "", tenant: str = "") -> int:
    """Return the signed 64-bit hash that the outbox stores for an ordering key.

    The hash is part of the storage format. It distinguishes only transactions from other
    resources, so two outbox rows share an ordering key if both hash and resource are equal.

    Args:
        resource: The resource of the event.
        subject: The subject or, for a reversal, the id of the original transaction.
        schema: The schema of the row, if each tenant has its own table.
        tenant: The tenant of the row, if two tenants can use the same id.
    """
    kind = TRANSACTION_RESOURCE if resource == TRANSACTION_RESOURCE else "subject"
    name = ".".join(filter(None, (schema, tenant, subject)))
    digest = blake2b(f"{kind}:{name}".encode(errors="replace"), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)
