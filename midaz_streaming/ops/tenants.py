"""Builds write contexts for stored rows, whose original writes are no longer known."""

from collections.abc import Sequence
from datetime import UTC, datetime

from django.core.exceptions import ImproperlyConfigured
from django.db import connections

from midaz_streaming import tenancy
from midaz_streaming.capture.write_context import WriteContext
from midaz_streaming.contract import headers
from midaz_streaming.mapping.base import TENANT
from midaz_streaming.mapping.reader import RowReader


def build_write_contexts(
    reader: RowReader, using: str, tenants: Sequence[str]
) -> list[WriteContext]:
    """Return a context for each of `tenants`.

    If the table exists once per schema, `tenants` are schema names, and none means all of them.
    """
    tenants = [headers.validate_header(headers.TENANT, name) for name in dict.fromkeys(tenants)]
    if not reader.per_schema:
        return [WriteContext(datetime.now(UTC), {}).with_tenant(name) for name in tenants]
    schemas = tenancy.list_tenant_schemas(using)
    if unknown := [name for name in tenants if name not in schemas]:
        raise ImproperlyConfigured(f"No tenant has the schema {', '.join(map(repr, unknown))}.")
    return [_build_schema_context(reader, using, schema) for schema in tenants or schemas]


def _build_schema_context(reader: RowReader, using: str, schema: str) -> WriteContext:
    has_tenant_column = TENANT in reader.mapping.columns
    connection = connections[using]
    with tenancy.use_schema(connection, schema):
        context = WriteContext.capture_current(connection, "" if has_tenant_column else None)
    if not (has_tenant_column or context.tenant):
        raise ImproperlyConfigured(
            f"The resolver can't know the tenant of the schema {schema!r}: {context.tenant_error}."
        )
    return context._replace(trace={})
