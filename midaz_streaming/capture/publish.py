"""`publish()`: custom events. What only an enabled app needs is imported lazily."""

from contextlib import nullcontext, suppress

from django.db import connections, router, transaction
from django.db.backends.base.base import BaseDatabaseWrapper

from midaz_streaming.capture.write_context import WriteContext, compose_record, validate_subject
from midaz_streaming.conf import conf
from midaz_streaming.context import convert_to_text, suppressed
from midaz_streaming.contract import catalog, headers
from midaz_streaming.contract.lifecycle import STATUS_AFTER
from midaz_streaming.contract.serialization import InvalidEvent, check_payload_size, encode_payload
from midaz_streaming.models import OutboxEvent
from midaz_streaming.tenancy import TenantScopeError
lazy from midaz_streaming.capture.builder import compute_ordering_key, read_in_scope
lazy from midaz_streaming.capture.commit import get_change_log
lazy from midaz_streaming.contract.ordering import hash_ordering_key
lazy from midaz_streaming.mapping.base import PARENT
lazy from midaz_streaming.mapping.registry import get_mappings, get_reader
lazy from midaz_streaming.orm.transactions import is_in_transaction
lazy from midaz_streaming.outbox.record import OutboxRecord


def publish(
    key: str,
    data: object,
    *,
    subject: object = None,
    tenant_id: object = None,
    using: str | None = None,
) -> None:
    """Publish a registered event when the open transaction commits, or now if there is none.

    Args:
        key: The key of a registered event type, such as `"invoice.emailed"`.
        data: The payload: a mapping, a dataclass or a msgspec struct. It must match the event
            type's `payload_type`, if that is set.
        subject: The id of what the event is about. Events with the same resource and subject
            stay in order, including those of a tracked row.
        tenant_id: The tenant. By default it is resolved as for a tracked write.
        using: The database alias. By default the router chooses.

    Raises:
        InvalidEvent: The event could never be sent. Also raised while streaming is disabled.
    """
    event_type = catalog.get_event_type(key)
    if event_type.event_key in STATUS_AFTER:
        raise InvalidEvent(f"{key} is published by saving a transaction, not by hand")
    subject = "" if subject is None else validate_subject(subject)
    if tenant_id is not None:
        tenant_id = headers.validate_header(headers.TENANT, convert_to_text(tenant_id))
    body = encode_payload(data)
    check_payload_size(body)
    event_type.validate_payload(body)
    if not conf.enabled or suppressed.get():
        return
    conf.require_valid_configuration()
    connection = connections[using or router.db_for_write(OutboxEvent)]
    context = WriteContext.capture_current(connection, tenant_id)
    record = _build_custom_record(connection, event_type, context, subject, body)
    with nullcontext() if is_in_transaction(connection) else transaction.atomic(connection.alias):
        get_change_log(connection).add(record)


def _build_custom_record(
    connection: BaseDatabaseWrapper,
    event_type: catalog.EventType,
    context: WriteContext,
    subject: str,
    body: bytes,
) -> OutboxRecord:
    """Return the record. For a tracked resource it has the ordering key of the subject's row."""
    resource = event_type.resource_type
    mappings = (mapping for mapping in get_mappings() if mapping.resource == resource)
    mapping = next(mappings, None)
    if mapping is None or not subject:
        record = compose_record(event_type, context, subject, body, ordering_key=0)
        record.ordering_key = hash_ordering_key(resource, subject or record.event.id)
        return record
    reader, root_id = get_reader(mapping, connection.alias), subject
    if PARENT in mapping.columns:  # The subject may be a reversal.
        with suppress(TenantScopeError):
            ancestries = read_in_scope(
                connection,
                reader,
                context.scope,
                lambda: reader.read_ancestries(connection, [subject]),
            )
            root_id = ancestries[subject][-1]
    ordering_key = compute_ordering_key(reader, context, root_id)
    return compose_record(event_type, context, subject, body, ordering_key, root_id)
