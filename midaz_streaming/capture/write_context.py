"""The values that are fixed at the time of a write, and the outbox record built from them."""

from datetime import UTC, datetime
from typing import NamedTuple, Self
from uuid import UUID

from django.db.backends.base.base import BaseDatabaseWrapper

from midaz_streaming import telemetry, tenancy
from midaz_streaming.conf import conf
from midaz_streaming.context import convert_to_text, get_current_tenant
from midaz_streaming.contract import headers
from midaz_streaming.contract.catalog import EventType
from midaz_streaming.contract.event import Event, build_headers
from midaz_streaming.contract.serialization import InvalidEvent, generate_uuid7
from midaz_streaming.models import ParkReason
from midaz_streaming.orm.connections import SavepointRolledBack, call_in_savepoint
from midaz_streaming.outbox.record import OutboxRecord
from midaz_streaming.redaction import describe_error

_EMPTY_TENANT_ERROR = "the tenant is empty"
_EXTENSION_HEADERS = (headers.REPAIRED, headers.ROW)


class WriteContext(NamedTuple):
    """When, where and for which tenant a write was made."""

    time: datetime
    trace: dict[str, str]
    schema: str = ""
    tenant: str = ""
    # The error that the event is parked with if `tenant` is empty.
    tenant_error: str = _EMPTY_TENANT_ERROR
    # Set when an event is rebuilt, so that it keeps its identity.
    event_id: str = ""
    source: str = ""
    # Headers that only some events have, such as `headers.REPAIRED`.
    extensions: tuple[tuple[str, str], ...] = ()

    @classmethod
    def capture_current(cls, connection: BaseDatabaseWrapper, tenant: object = None) -> Self:
        """Return the context of a write on `connection` now.

        If `tenant` is `None`, it comes from the first of: the `tenant()` block, the resolver, the
        active schema, and the default tenant.
        """
        schema = tenancy.get_current_schema(connection)
        if tenant is None:
            tenant = get_current_tenant()
        time, trace = datetime.now(UTC), telemetry.get_trace_headers()
        if tenant is None and conf.tenant_resolver:
            try:
                tenant = call_in_savepoint(connection, conf.tenant_resolver)
            except SavepointRolledBack as failure:
                return cls(time, trace, schema, tenant_error=describe_error(failure.error))
        elif tenant is None:
            tenant = schema or headers.DEFAULT_TENANT
        return cls(time, trace, schema, *_parse_tenant(tenant))

    @classmethod
    def from_record(cls, record: OutboxRecord) -> Self:
        """Return the context of the write that produced `record`."""
        event = record.event
        stored = event.headers
        return cls(
            time=event.time,
            trace={name: stored[name] for name in headers.TRACE if name in stored},
            schema=record.schema,
            tenant=event.tenant_id,
            tenant_error=record.error or _EMPTY_TENANT_ERROR,
            event_id=event.id,
            source=event.source,
            extensions=tuple((name, stored[name]) for name in _EXTENSION_HEADERS if name in stored),
        )

    @property
    def scope(self) -> tenancy.TenantScope:
        """The scope in which the written rows must be read."""
        return tenancy.make_tenant_scope(self.schema, self.tenant)

    def with_tenant(self, tenant: object) -> Self:
        """Return a copy with `tenant`, or with a `tenant_error` if it is invalid or an error."""
        tenant_id, tenant_error = _parse_tenant(tenant)
        return self._replace(tenant=tenant_id, tenant_error=tenant_error)


def _parse_tenant(tenant: object) -> tuple[str, str]:
    """Return the values of `WriteContext.tenant` and `WriteContext.tenant_error`."""
    if isinstance(tenant, Exception):
        return "", describe_error(tenant)
    try:
        return headers.validate_header(headers.TENANT, convert_to_text(tenant)), _EMPTY_TENANT_ERROR
    except Exception as error:  # `str(tenant)` can run the project's code.
        return "", describe_error(error)


def compose_record(
    event_type: EventType,
    context: WriteContext,
    subject: str,
    body: bytes,
    ordering_key: int,
    root_id: str = "",
) -> OutboxRecord:
    """Return the outbox record of an event. It is parked if `context` has no tenant.

    For a reversal, `root_id` is the id of the original transaction.
    """
    event_id = context.event_id or generate_uuid7(context.time)
    source = context.source or conf.source
    event_headers = build_headers(
        event_type, source, event_id, context.time, subject, context.tenant
    )
    event_headers.update(context.extensions)
    if conf.standard_headers:
        event_headers |= headers.build_standard_headers(event_headers)
    event_headers |= context.trace
    partition_key = context.tenant
    if conf.partition_key == "transaction":
        partition_key = root_id or subject or context.tenant
    event = Event(event_headers, body, headers.get_topic_name(source), partition_key)
    record = OutboxRecord(event, ordering_key, schema=context.schema)
    if not context.tenant:
        record.reason, record.error = ParkReason.TENANT.value, context.tenant_error
    return record


def validate_subject(subject: object) -> str:
    """Return `subject` as text, or raise `InvalidEvent` if it can't be a `ce-subject`."""
    if not isinstance(subject, str | int | UUID):
        raise InvalidEvent(f"the subject must be text, not {type(subject).__name__}")
    return headers.validate_header(headers.SUBJECT, str(subject))
