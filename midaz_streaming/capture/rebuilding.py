"""Builds stored events again from their rows, under their own ids and in their tenants' scopes."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
from django.db.backends.base.base import BaseDatabaseWrapper

from midaz_streaming import tenancy
from midaz_streaming.capture.builder import (
    PendingEvent,
    build_records,
    read_in_scope,
)
from midaz_streaming.capture.write_context import WriteContext
from midaz_streaming.contract import lifecycle
from midaz_streaming.contract.event import Event
from midaz_streaming.contract.payload import SCALAR_ITEM
from midaz_streaming.mapping.base import ModelMapping, RowKey, RowSnapshot, RowState
from midaz_streaming.mapping.declarations import TRANSACTION
from midaz_streaming.mapping.reader import RowReader
from midaz_streaming.mapping.registry import cache_with_mappings, get_mapping_by_label, get_reader
from midaz_streaming.models import ParkReason
from midaz_streaming.outbox.record import OutboxRecord

# Payload keys, each with the tree of its object or of its list's items. An empty tree is a leaf.
type KeyTree = dict[str, KeyTree]

# Keeps each number's text, so that a payload is encoded again without rounding.
decode_payload = msgspec.json.Decoder(float_hook=msgspec.Raw).decode


def rebuild_in_scope(
    connection: BaseDatabaseWrapper,
    records: list[OutboxRecord],
    rebuild: Callable[[RowReader, list[OutboxRecord]], list[OutboxRecord]],
) -> list[OutboxRecord]:
    """Call `rebuild` in the scope of `records`, which share a mapping and a tenant.

    If the mapping is unknown or the scope can't be entered, return parked copies.
    """
    first = records[0]
    mapping = find_record_mapping(first)
    if mapping is None:
        error = LookupError(f"{first.mapping_label} is no longer tracked with {first.event.key}")
        return park_as_unreadable(records, error)
    reader = get_reader(mapping, connection.alias)
    scope = tenancy.make_tenant_scope(first.schema, first.event.tenant_id)
    try:
        return read_in_scope(connection, reader, scope, partial(rebuild, reader, records))
    except tenancy.TenantScopeError as failure:
        return park_as_unreadable(records, failure.error)


def rebuild_records(
    connection: BaseDatabaseWrapper, reader: RowReader, records: Sequence[OutboxRecord]
) -> list[OutboxRecord]:
    """Build `records` again from their rows, without finalizing. A deleted row keeps its body."""
    snapshots = reader.read_snapshots(connection, parse_row_keys(reader, records))
    return rebuild_from_snapshots(connection, reader, records, snapshots)


def park_as_unreadable(records: Iterable[OutboxRecord], error: Exception) -> list[OutboxRecord]:
    """Return a copy of each of `records` that is parked with `error`."""
    copies = [msgspec.structs.replace(record, is_draft=False) for record in records]
    for record in copies:
        record.park(ParkReason.UNREADABLE, error)
    return copies


def restore_unmapped_keys(mapping: ModelMapping, draft: OutboxRecord, record: OutboxRecord) -> None:
    """Copy to `record` the values of `draft` that only the mapping of its writer could read."""
    stored, current = decode_payload(draft.event.body), decode_payload(record.event.body)
    merged = _merge_values(stored, current, _build_key_tree(mapping))
    record.event.body = msgspec.json.encode(merged)


@cache_with_mappings
def _build_key_tree(mapping: ModelMapping) -> KeyTree:
    """Return the payload keys that `mapping` reads again for a draft."""
    paths = set(mapping.columns) if mapping.resource == TRANSACTION else set()
    for name, collection in mapping.collections.items():
        paths |= {name if path == SCALAR_ITEM else f"{name}.{path}" for path in collection.columns}
    tree: KeyTree = {}
    for path in paths:
        if path.partition(".")[0] in paths:  # The whole object is read.
            path = path.partition(".")[0]
        node = tree
        for key in path.split("."):
            node = node.setdefault(key, {})
    return tree


def _merge_values(stored: Any, current: Any, tree: KeyTree) -> Any:
    """Take the keys in `tree` from `current`, and all others from `stored`."""
    if tree and isinstance(stored, list) and isinstance(current, list):
        stored_items = {item["id"]: item for item in stored if _has_id(item)}
        return [
            _merge_values(stored_items.get(item["id"]), item, tree) if _has_id(item) else item
            for item in current
        ]
    if not (tree and isinstance(stored, dict) and isinstance(current, dict)):
        return current
    merged = {}
    for key in current | stored:
        if key not in tree:
            merged[key] = stored[key] if key in stored else current[key]
        elif key in current:
            merged[key] = _merge_values(stored.get(key), current[key], tree[key])
        elif unmapped := _merge_values(stored[key], {}, tree[key]):
            merged[key] = unmapped
    return merged


def _has_id(item: object) -> bool:
    return isinstance(item, dict) and bool(item.get("id"))


def rebuild_from_snapshots(
    connection: BaseDatabaseWrapper,
    reader: RowReader,
    records: Sequence[OutboxRecord],
    snapshots: dict[RowKey, RowSnapshot],
) -> list[OutboxRecord]:
    """Build `records` again from `snapshots`. A record without a snapshot keeps its body."""
    events = {}
    for record in records:
        row_key = parse_row_key(reader, record)
        if snapshot := snapshots.get(row_key):
            event_key = record.event.key
            if event_key in (lifecycle.POSTED, lifecycle.REVERTED) and snapshot.state:
                event_key = lifecycle.POSTED if snapshot.parent is None else lifecycle.REVERTED
            state, context = _get_event_state(record, snapshot), WriteContext.from_record(record)
            events[record] = PendingEvent(event_key, row_key, state, context, snapshot)
    built = dict(zip(events, build_records(connection, reader, list(events.values())), strict=True))
    results = [built.get(record) or copy_record(record) for record in records]
    for record, result in zip(records, results, strict=True):
        result.id, result.unit_id, result.sequence = record.id, record.unit_id, record.sequence
    return results


def _get_event_state(record: OutboxRecord, snapshot: RowSnapshot) -> RowState:
    """Return the row's state, or the status of the event's own transition if that differs."""
    status = lifecycle.STATUS_AFTER.get(record.event.key)
    if status is None or (snapshot.state and snapshot.state.code == status):
        return snapshot.state or RowState("")
    description = None
    with suppress(KeyError, TypeError, msgspec.DecodeError):  # The body may be empty.
        description = decode_payload(record.event.body)["status"]["description"]
    return RowState(status, description)


def copy_record(record: OutboxRecord) -> OutboxRecord:
    """Return a copy that is not a draft. It is parked if it has no tenant or no body."""
    event = record.event
    copied_event = Event(event.headers, event.body, event.topic, event.partition_key)
    result = msgspec.structs.replace(record, event=copied_event, is_draft=False, reason="")
    if not event.body:
        result.park(ParkReason.PAYLOAD, LookupError("the row is no longer stored"))
    elif not event.tenant_id:
        result.reason = ParkReason.TENANT.value
    return result


def find_record_mapping(record: OutboxRecord) -> ModelMapping | None:
    """Return the mapping that built `record`, if this process has it with that event."""
    mapping = get_mapping_by_label(record.mapping_label)
    return mapping if mapping and record.event.key in mapping.event_types else None


def parse_row_key(reader: RowReader, record: OutboxRecord) -> RowKey:
    """Return the primary key of the row that `record` is about."""
    return reader.mapping.key_field.to_python(record.row_key)


def parse_row_keys(reader: RowReader, records: Iterable[OutboxRecord]) -> set[RowKey]:
    """Return the primary keys of the rows that `records` are about."""
    return {parse_row_key(reader, record) for record in records}
