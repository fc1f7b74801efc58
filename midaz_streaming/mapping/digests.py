"""Selects the digester for an event, from the mappings that publish its key."""

from midaz_streaming.contract.digests import EntityDigester, TransactionDigester
from midaz_streaming.contract.event import Event
from midaz_streaming.contract.headers import get_major_version
from midaz_streaming.contract.lifecycle import STATUS_AFTER
from midaz_streaming.mapping.declarations import TRANSACTION
from midaz_streaming.mapping.registry import cache_with_mappings, get_mappings


def compute_digest(event: Event) -> bytes:
    """Return the digest that the event log stores, or `b""` if no mapping publishes the event."""
    digester = get_digester(event.key, event.schema_version)
    return digester.digest_body(event.body) if digester else b""


@cache_with_mappings
def get_digester(
    event_key: str, schema_version: str
) -> TransactionDigester | EntityDigester | None:
    """Return the digester for this key and version, or `None` if no mapping publishes them."""
    if event_key in STATUS_AFTER:
        return get_transaction_digester()
    major_version = get_major_version(schema_version)
    mappings = [
        mapping
        for mapping in get_mappings()
        if event_key in mapping.payloads and mapping.major_version == major_version
    ]
    if not mappings:
        return None
    # An event does not name its model, so a digest covers all the models of its resource.
    descriptions: dict[str, str] = {}
    for mapping in mappings:
        for key in {path.partition(".")[0] for path in mapping.payloads[event_key]}:
            descriptions[key] = descriptions.get(key, "") + mapping.key_fingerprints[key]
    return EntityDigester(
        descriptions,
        frozenset.intersection(*(mapping.compared_keys for mapping in mappings)),
        has_optional_keys=any(
            mapping.tracked.is_midaz_resource or mapping.payload_hook for mapping in mappings
        ),
    )


@cache_with_mappings
def get_transaction_digester() -> TransactionDigester:
    """Return the digester for the lifecycle events of all transaction models."""
    mapped_paths: set[str] = set()
    for mapping in get_mappings():
        if mapping.resource == TRANSACTION:
            mapped_paths.update(mapping.columns)
            for collection in mapping.collections.values():
                mapped_paths.update(f"operations.{path}" for path in collection.columns)
    return TransactionDigester(mapped_paths)
