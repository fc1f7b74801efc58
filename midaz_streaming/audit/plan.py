"""Lists the tables that a run reads: each mapping's, in each database and for each tenant."""

from collections.abc import Collection
from datetime import UTC, datetime

from django.core.exceptions import ImproperlyConfigured
from django.db import connections, router

from midaz_streaming import tenancy
from midaz_streaming.audit.report import Report, Selection
from midaz_streaming.audit.tables import TableQueries, TrackedTable, has_unique_ids
from midaz_streaming.capture.write_context import WriteContext
from midaz_streaming.conf import conf
from midaz_streaming.contract import headers
from midaz_streaming.db.capabilities import can_detect_tenant_isolation
from midaz_streaming.mapping.base import TENANT, ModelMapping
from midaz_streaming.mapping.declarations import TRANSACTION
from midaz_streaming.mapping.registry import get_mappings, get_mappings_for_resource, get_reader
from midaz_streaming.ops import databases
from midaz_streaming.ops.tenants import build_write_contexts

TENANT_REQUIRED = "STREAMING_TENANT_CONTEXT shows one tenant's rows at a time. Give --tenant."


class Plan:
    """Resolves a selection against the project's mappings and databases."""

    def __init__(self, selection: Selection) -> None:
        self.selection = selection
        resource, database = selection.resource, selection.database
        mappings = get_mappings_for_resource(resource) if resource else get_mappings()
        if not mappings:
            raise ImproperlyConfigured("No model is tracked.")
        if database and database not in connections:
            raise ImproperlyConfigured(f"DATABASES has no alias {database!r}.")
        self.outbox_aliases = databases.list_outbox_databases()
        self.unreachable_aliases = [
            alias
            for alias, is_usable in databases.probe_other_databases().items()
            if is_usable is None
        ]
        # Accounts and holders come before the transactions that refer to them.
        mappings = sorted(mappings, key=lambda mapping: mapping.resource == TRANSACTION)
        self._aliases = {mapping: self._list_aliases(mapping) for mapping in mappings}
        self._queries = [
            TableQueries(mapping, alias)
            for mapping, aliases in self._aliases.items()
            for alias in ([database] if database else aliases)
        ]
        self.event_keys = {key for queries in self._queries for key in queries.rule.event_keys}

    def list_tables(
        self, published: Collection[tuple[str, str]], report: Report
    ) -> list[TrackedTable]:
        """Return the tables, given each event key with each tenant that it was published for."""
        all_tenants = sorted({tenant for _, tenant in published if tenant})
        if conf.tenant_context and not self.selection.tenants:
            if not all_tenants:
                raise ImproperlyConfigured(TENANT_REQUIRED)
            report.add_note(
                f"Only the {len(all_tenants):,} tenants that have events were covered. Name any "
                "other with --tenant."
            )
        for alias in self.unreachable_aliases:
            report.add_note(f"The database {alias!r} did not answer, so its rows are unknown.")
        tables = []
        for queries in self._queries:
            own_tenants = {tenant for key, tenant in published if key in queries.rule.event_keys}
            mapping_tables = self._create_tables(queries, own_tenants, all_tenants)
            if self.selection.tenants and not mapping_tables:
                label = queries.reader.mapping.model._meta.label
                report.add_note(f"Left out {label}, whose table all tenants share.")
            tables += mapping_tables
        return tables

    def is_exhaustive(self, table: TrackedTable) -> bool:
        """Return whether a row that is in none of the selected tables is in none at all."""
        if table.is_per_tenant and self.selection.tenants and not table.tenant:
            return False
        return not (self.selection.database and len(self._aliases[table.mapping]) > 1)

    def _list_aliases(self, mapping: ModelMapping) -> list[str]:
        model = mapping.model
        aliases = [router.db_for_write(model)]
        for alias in self.outbox_aliases:
            connection = connections[alias]
            if alias not in aliases and (
                tenancy.is_per_schema(connection, model)
                or model._meta.db_table in connection.introspection.table_names(include_views=True)
            ):
                aliases.append(alias)
        return aliases

    def _create_tables(
        self, queries: TableQueries, own_tenants: set[str], all_tenants: list[str]
    ) -> list[TrackedTable]:
        reader, alias, tenants = queries.reader, queries.alias, self.selection.tenants
        if reader.per_schema:
            return self._create_schema_tables(queries, own_tenants)
        if tenants and any(get_reader(mapping, alias).per_schema for mapping in get_mappings()):
            return []
        if not conf.tenant_context:
            return [self._create_shared_table(queries, own_tenants or set(all_tenants))]
        contexts = build_write_contexts(reader, alias, tenants or all_tenants)
        connection = connections[alias]
        if not can_detect_tenant_isolation(connection) or tenancy.describe_tenant_isolation(
            connection, [reader.mapping.model]
        ):
            return [
                TrackedTable(queries, context, context.tenant, is_per_tenant=True)
                for context in contexts
            ]
        # Any tenant's context shows the whole of a table that all tenants share.
        if self.selection.is_tenant_filter or not tenants:
            return [TrackedTable(queries, contexts[0], "")]
        return [TrackedTable(queries, contexts[0], tenants[0])] if len(tenants) == 1 else []

    def _create_schema_tables(
        self, queries: TableQueries, own_tenants: set[str]
    ) -> list[TrackedTable]:
        reader, alias, tenants = queries.reader, queries.alias, self.selection.tenants
        contexts = build_write_contexts(reader, alias, tenants)
        stray_tenants: set[str] = set()
        if TENANT not in reader.mapping.columns:
            all_contexts = build_write_contexts(reader, alias, []) if tenants else contexts
            stray_tenants = own_tenants - {context.tenant for context in all_contexts}
        return [
            TrackedTable(
                queries, context, context.tenant, is_per_tenant=True, stray_tenants=stray_tenants
            )
            for context in contexts
        ]

    def _create_shared_table(self, queries: TableQueries, known_tenants: set[str]) -> TrackedTable:
        """Return a table that has the rows of every tenant."""
        mapping = queries.reader.mapping
        tenants = () if self.selection.is_tenant_filter else self.selection.tenants
        if tenants and all(TENANT in other.columns for other in get_mappings()):
            raise ImproperlyConfigured(
                "tenantId is mapped, so each row has its own. Drop --tenant."
            )
        if len(tenants) > 1:
            raise ImproperlyConfigured(
                "All the rows of this database are read alike. Name one tenant."
            )
        can_collide = len(self._aliases[mapping]) > 1 and not has_unique_ids(mapping)
        table = TrackedTable(
            queries, WriteContext(datetime.now(UTC), {}), "", is_per_database=can_collide
        )
        schema = tenancy.get_current_schema(table.connection)
        has_several_tenants = not schema and known_tenants - {headers.DEFAULT_TENANT}
        if TENANT in mapping.columns:
            table.is_per_tenant = can_collide
        elif tenants:
            table.tenant = headers.validate_header(headers.TENANT, tenants[0])
            table.is_per_tenant = can_collide and bool(self.selection.database)
        elif not (conf.tenant_resolver or has_several_tenants):
            table.tenant = schema or headers.DEFAULT_TENANT
        return table
