"""Reads one tracked table: in one database and, where tenants have their own rows, for one."""

import pickle
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime
from functools import cached_property, partial, reduce
from operator import or_
from typing import Any, NamedTuple

import msgspec
from django.conf import settings
from django.core.exceptions import FieldError, ImproperlyConfigured, ValidationError
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Q, QuerySet, UUIDField
from django.utils import timezone

from midaz_streaming import tenancy
from midaz_streaming.audit.history import Entry
from midaz_streaming.audit.report import AuditError
from midaz_streaming.audit.rules import EntityRule, TransactionRule
from midaz_streaming.capture.builder import read_in_scope
from midaz_streaming.capture.commit import lock_entities
from midaz_streaming.capture.write_context import WriteContext
from midaz_streaming.conf import conf
from midaz_streaming.context import convert_to_text
from midaz_streaming.contract import digests
from midaz_streaming.contract.serialization import serialize_decimal, serialize_time
from midaz_streaming.db.sql import BATCH_SIZE
from midaz_streaming.db.triggers import can_keep_deleted_rows
from midaz_streaming.mapping import columns, registry
from midaz_streaming.mapping.base import PARENT, TENANT, ModelMapping, RowKey, RowSnapshot
from midaz_streaming.mapping.declarations import TRANSACTION, resolve_concrete_model
from midaz_streaming.mapping.digests import get_transaction_digester
from midaz_streaming.mapping.entities import EntityMapping
from midaz_streaming.mapping.reader import KeyedQuery, RowReader, normalize_optional
from midaz_streaming.orm.compiled_query import fetch_column_batches
from midaz_streaming.redaction import describe_error

_EXCLUDE_SETTING = "STREAMING_AUDIT_EXCLUDE"


class RowIdentity(msgspec.Struct, gc=False):
    """Names a row. `key` is its primary key, or `None` if the row is gone."""

    key: RowKey
    row_id: str
    tenant: str
    # Changes with every write that publishes an event. Empty if the row is gone.
    version: str = ""


class RowTimes(NamedTuple):
    """When a row was created and last updated, if its model stores that."""

    created: datetime | None = None
    updated: datetime | None = None


class TableQueries:
    """The queries of one mapping on one database, which the tables of all tenants share."""

    def __init__(self, mapping: ModelMapping, alias: str) -> None:
        self.reader, self.alias = registry.get_reader(mapping, alias), alias
        self.rows = mapping.get_queryset(alias).order_by()
        self.time_columns = [mapping.find_time_column(path) for path in ("createdAt", "updatedAt")]
        self.times = self._select(self.time_columns)
        self.rule = _create_rule(mapping, connections[alias])
        condition, self.excluded_ids = _parse_exclusions(mapping)
        self.exclusions = self._select([condition]) if condition else None
        id_column, tenant_column = mapping.columns["id"], mapping.columns.get(TENANT)
        self.keys_by_id = KeyedQuery(
            self.rows.annotate(streamed_id=id_column.expression),
            "streamed_id",
            id_column.field,
            [columns.resolve_column(mapping.model, mapping.key_field.attname), tenant_column],
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """Send only the mapping's label to a worker process, which compiles the queries once."""
        return _get_worker_queries, (self.reader.mapping.label, self.alias)

    @cached_property
    def transaction_summaries(self) -> tuple[KeyedQuery, list[KeyedQuery]]:
        """The queries for the compared columns of transactions, and of their operations."""
        mapping = self.reader.mapping
        paths = [PARENT, "id", TENANT, *digests.TRANSACTION_KEYS, "status.code"]
        return self._select([mapping.columns.get(path) for path in paths]), [
            KeyedQuery(
                collection.queryset.using(self.alias).order_by(),
                collection.owner_key_lookup,
                mapping.key_field,
                [collection.columns.get(path) for path in digests.OPERATION_KEYS],
            )
            for collection in mapping.collections.values()
        ]

    def _select(self, selected: list[columns.Column | None]) -> KeyedQuery:
        key_field = self.reader.mapping.key_field
        return KeyedQuery(self.rows, key_field.attname, key_field, selected)


@registry.cache_with_mappings
def _get_worker_queries(label: str, alias: str) -> TableQueries:
    mapping = registry.get_mapping_by_label(label)
    assert mapping is not None
    return TableQueries(mapping, alias)


@dataclass(eq=False)
class TrackedTable:
    """The rows of one mapping that one scope shows."""

    queries: TableQueries
    context: WriteContext
    # The tenant of a row that has no tenant column and no event. Empty if that is unknown.
    tenant: str
    # Whether another tenant may have a row with the same id.
    is_per_tenant: bool = False
    # Whether another database may have a row with the same id.
    is_per_database: bool = False
    # The tenants that have events and no schema, so that those may be about any schema's rows.
    stray_tenants: Collection[str] = ()

    @property
    def reader(self) -> RowReader:
        return self.queries.reader

    @property
    def mapping(self) -> ModelMapping:
        return self.queries.reader.mapping

    @property
    def connection(self) -> BaseDatabaseWrapper:
        return connections[self.queries.alias]

    def owns_entry(self, entry: Entry, row_tenant: str) -> bool:
        """Return whether `entry` is about this table's row with its id and `row_tenant`."""
        queries = self.queries
        if entry.key not in queries.rule.event_keys:
            return False
        if entry.schema and queries.reader.per_schema:
            return entry.schema == self.context.schema
        if self.is_per_database and not entry.is_imported:
            return entry.database == queries.alias
        if self.is_per_tenant:
            return entry.tenant == row_tenant or entry.tenant in self.stray_tenants
        return True

    def may_own_entry(self, entry: Entry) -> bool:
        """Return whether the row of `entry` can be in this table."""
        return self.owns_entry(entry, self.tenant or entry.tenant)

    def is_entry_ambiguous(self, entry: Entry) -> bool:
        """Return whether an entry that `owns_entry` accepts may be about another table's row."""
        if not entry.is_imported or has_unique_ids(self.mapping):
            return False
        is_other_tenant = self.tenant not in ("", entry.tenant)
        return is_other_tenant or (self.is_per_database and not self.is_per_tenant)

    def iter_keys(self, since: datetime | None = None) -> Iterator[list[RowKey]]:
        """Yield the primary keys of all rows, or of those created or updated since a time."""
        key_name = self.mapping.key_field.attname
        keys = self.queries.rows.values_list(key_name)
        if since is not None:
            yield from self._iter_recent_keys(keys, since)
            return
        page = ordered_keys = keys.order_by(key_name)
        while batch := self.call_in_scope(_fetch_first_batch, page):
            yield batch
            page = ordered_keys.filter(**{f"{key_name}__gt": batch[-1]})

    def count_rows(self) -> int:
        """Return the number of rows."""
        return self.call_in_scope(self.queries.rows.count)

    def read_rows(self, keys: Collection[RowKey]) -> dict[RowKey, RowSnapshot]:
        """Return the rows that exist, with their lists."""
        return self.call_in_scope(self.reader.read_snapshots, self.connection, keys)

    def read_transaction_summaries(self, keys: Collection[RowKey]) -> dict[RowKey, RowSnapshot]:
        """Return transactions with only the compared columns, in a fraction of the time.

        The `row` of each is its key, parent, id, tenant, amount, asset and status.
        """
        query, _ = self.queries.transaction_summaries
        rows, errors = self.call_in_scope(query.fetch_rows, self.connection, keys)
        summaries = {key: RowSnapshot(None, error=error) for key, error in errors.items()}
        states: dict[object, Any] = {}
        for row in rows:
            key, parent, row_id, tenant, _, _, status = row
            try:
                if (state := states.get(status)) is None:
                    state = states[status] = self.mapping.compute_state((status, None))
            except Exception:  # The status is unreadable.
                state = None
            if parent is not None:
                parent = normalize_optional(parent)
            summaries[key] = RowSnapshot(state, parent, row_id, tenant, row)
        return summaries

    def digest_transaction_summaries(self, summaries: list[RowSnapshot]) -> dict[RowKey, bytes]:
        """Return the digest of each summary's payload, unless a value can't be serialized."""
        _, queries = self.queries.transaction_summaries
        keys = [summary.row[0] for summary in summaries]
        operations: dict[RowKey, list[digests.OperationValues]] = defaultdict(list)
        for query in queries:
            rows, _ = self.call_in_scope(query.fetch_rows, self.connection, keys)
            for key, operation_id, kind, amount, asset, account_id, alias in rows:
                try:
                    values = (
                        "" if operation_id is None else str(operation_id),
                        "" if kind is None else str(kind).upper(),
                        "" if amount is None else serialize_decimal(amount),
                        "" if asset is None else str(asset),
                        "" if account_id is None else str(account_id),
                        "" if alias is None else str(alias),
                    )
                except Exception:  # Without this operation, the digest matches no entry.
                    continue
                operations[key].append(values)
        digest_values = get_transaction_digester().digest_values
        results = {}
        for summary in summaries:
            key, _, _, _, amount, asset, _ = summary.row
            try:
                results[key] = digest_values(
                    "" if amount is None else serialize_decimal(amount),
                    "" if asset is None else str(asset),
                    operations[key],
                )
            except Exception:
                continue
        return results

    def identify_rows(self, rows: dict[RowKey, RowSnapshot]) -> list[RowIdentity]:
        """Return the identities of the rows whose id, tenant and state can be read."""
        identities = []
        is_transaction = self.mapping.resource == TRANSACTION
        for key, row in rows.items():
            try:
                tenant = self.tenant if row.tenant is None else convert_to_text(row.tenant)
                if row.state is not None:
                    version = row.state.code if is_transaction else str(row.state)
                    identities.append(RowIdentity(key, str(row.id), tenant or self.tenant, version))
            except Exception:  # An unreadable value raises when it is converted.
                continue
        return identities

    def find_excluded_keys(self, identities: Collection[RowIdentity]) -> set[RowKey]:
        """Return the keys of the rows that STREAMING_AUDIT_EXCLUDE names."""
        queries = self.queries
        excluded = {row.key for row in identities if row.row_id in queries.excluded_ids}
        if queries.exclusions:
            keys = [row.key for row in identities]
            rows, _ = self.call_in_scope(queries.exclusions.fetch_rows, self.connection, keys)
            excluded.update(key for key, is_excluded in rows if is_excluded)
        return excluded

    def read_times(self, keys: Collection[RowKey]) -> dict[RowKey, RowTimes]:
        """Return the times of each of `keys`."""
        times = dict.fromkeys(keys, RowTimes())
        if keys and any(self.queries.time_columns):
            rows, _ = self.call_in_scope(self.queries.times.fetch_rows, self.connection, keys)
            for key, created, updated in rows:
                times[key] = RowTimes(_convert_time(created), _convert_time(updated))
        return times

    def find_rows(self, row_ids: Collection[str]) -> list[RowIdentity]:
        """Return the rows that are published under one of `row_ids`."""
        values = _parse_values(self.mapping.columns["id"].field, row_ids)
        query = self.queries.keys_by_id
        rows, errors = self.call_in_scope(query.fetch_rows, self.connection, values)
        for error in errors.values():
            raise AuditError(f"The rows can't be read: {describe_error(error)}") from error
        parse_key = self.mapping.key_field.to_python
        return [
            RowIdentity(parse_key(key), str(row_id), convert_to_text(tenant) or self.tenant)
            for row_id, key, tenant in rows
        ]

    def match_entries(self, entries: Collection[Entry]) -> list[tuple[Entry, RowKey]]:
        """Return each of `entries` whose row is in this table, with the row's primary key."""
        entries_by_id = defaultdict(list)
        for entry in filter(self.may_own_entry, entries):
            entries_by_id[entry.row_id].append(entry)
        if not entries_by_id:
            return []
        return [
            (entry, row.key)
            for row in self.find_rows(entries_by_id)
            for entry in entries_by_id.get(row.row_id, ())
            if self.owns_entry(entry, row.tenant)
        ]

    def find_renamed_rows(self, row_ids: Collection[str]) -> dict[str, RowIdentity]:
        """Return the rows that have one of `row_ids` as their primary key but not as their id."""
        rows = self.call_in_scope(
            self.reader.read_rows, self.connection, _parse_values(self.mapping.key_field, row_ids)
        )
        return {str(row.key): row for row in self.identify_rows(rows) if row.row_id != str(row.key)}

    def get_name(self, identity: RowIdentity) -> tuple[str, str]:
        """Return the id and, where another tenant may have that id, the tenant."""
        return identity.row_id, identity.tenant if self.is_per_tenant else ""

    def get_stages(self, rows: dict[RowKey, RowSnapshot]) -> dict[RowKey, int]:
        """Return 0 for an entity, 1 for a transaction, 2 for its reversal, and so on."""
        first_stage = int(self.mapping.resource == TRANSACTION)
        parents = {row.parent for row in rows.values()} - {None}
        if not parents:
            return dict.fromkeys(rows, first_stage)
        ancestries = self.call_in_scope(self.reader.read_ancestries, self.connection, parents)
        return {key: first_stage + len(ancestries.get(row.parent, ())) for key, row in rows.items()}

    def lock_rows(self, keys: Collection[RowKey]) -> set[RowKey]:
        """Lock the rows that no other transaction holds. Waiting could cause a deadlock.

        Writers of the rows' lists can't commit either, until the transaction ends.
        """
        lock_rows = partial(self.reader.lock_rows, skip_locked=True)
        locked_keys = set(self.call_in_scope(lock_rows, self.connection, keys))
        lock_entities(self.connection, self.mapping, locked_keys)
        return locked_keys

    def call_in_scope[T](
        self, function: Callable[..., T], *arguments: Any, scope: tenancy.TenantScope | None = None
    ) -> T:
        """Call `function` in the table's tenant scope, or in `scope`."""
        try:
            return read_in_scope(
                self.connection,
                self.reader,
                scope or self.context.scope,
                lambda: function(*arguments),
            )
        except tenancy.TenantScopeError as failure:
            raise AuditError(
                f"The rows can't be read: {describe_error(failure.error)}"
            ) from failure

    def _iter_recent_keys(self, keys: QuerySet[Any], since: datetime) -> Iterator[list[RowKey]]:
        """Use one query, because one that is ordered by key might not use the time indexes."""
        times = {
            f"streamed_{index}": column.expression
            for index, column in enumerate(self.queries.time_columns)
            if column
        }
        if not times:
            return
        start = since if settings.USE_TZ else timezone.make_naive(since)
        is_recent = Q(*((f"{name}__gte", start) for name in times), _connector=Q.OR)
        batches = fetch_column_batches(keys.alias(**times).filter(is_recent))
        # All batches are read in one tenant scope, and take much less memory when pickled.
        yield from map(pickle.loads, self.call_in_scope(list, map(pickle.dumps, batches)))


def _create_rule(
    mapping: ModelMapping, connection: BaseDatabaseWrapper
) -> TransactionRule | EntityRule:
    if mapping.resource == TRANSACTION:
        return TransactionRule(mapping)
    assert isinstance(mapping, EntityMapping)
    keeps_deleted_rows = mapping.deleted_condition is None and can_keep_deleted_rows(
        connection, mapping.model._meta.db_table
    )
    return EntityRule(mapping, keeps_deleted_rows=keeps_deleted_rows)


def _parse_exclusions(mapping: ModelMapping) -> tuple[columns.Column | None, set[str]]:
    """Return the condition and the ids that STREAMING_AUDIT_EXCLUDE gives for the model."""
    items: list[object] = []
    for label, value in conf.audit_exclude.items():
        model = resolve_concrete_model(label, _EXCLUDE_SETTING)
        if all(other.model is not model for other in registry.get_mappings()):
            raise ImproperlyConfigured(f"{_EXCLUDE_SETTING} names {label}, which is not tracked.")
        if model is mapping.model:
            items += value if isinstance(value, list | tuple | set) else [value]
    row_ids = {str(item).strip() for item in items if not isinstance(item, Q)}
    conditions = [item for item in items if isinstance(item, Q)]
    if not conditions:
        return None, row_ids
    try:
        # An empty Q matches every row, but OR would drop it.
        condition = reduce(or_, conditions) if all(conditions) else Q()
        return columns.resolve_condition(mapping.model, condition), row_ids
    except (FieldError, ValueError, TypeError) as error:
        label = mapping.model._meta.label
        raise ImproperlyConfigured(f"{_EXCLUDE_SETTING}[{label!r}] is invalid: {error}") from None


def _fetch_first_batch(keys: QuerySet[Any]) -> list[RowKey]:
    return next(fetch_column_batches(keys[:BATCH_SIZE]), [])


def _parse_values(field: Any, texts: Collection[str]) -> list[Any]:
    """Convert `texts` to the field's type, leaving out the ids of other models."""
    values = []
    for text in set(texts):
        with suppress(ValidationError):
            values.append(field.to_python(text))
    return values


def _convert_time(value: object) -> datetime | None:
    if isinstance(value, datetime):
        return value.astimezone(UTC)
    return datetime.fromisoformat(serialize_time(value)) if isinstance(value, date) else None


def has_unique_ids(mapping: ModelMapping) -> bool:
    """Return whether no other database or tenant can have a row with the same id."""
    return isinstance(mapping.columns["id"].field, UUIDField)
