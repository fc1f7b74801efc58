"""Related changes: a write to a row in an entity's list is an update of that entity.

The write goes through the same handlers as any other. Its recorder then compares each row with its
before-image, and records a list change for the parents of those that differ.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import batched
from typing import Any, NamedTuple

import msgspec
from django.core.exceptions import ValidationError
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import QuerySet
lazy from django.contrib.contenttypes.models import ContentType

from midaz_streaming.capture.tables import (
    MappedTable,
    ReadRefused,
    WatchedTable,
    compute_lock_slots,
)
from midaz_streaming.db.sql import BATCH_SIZE
from midaz_streaming.mapping.base import RowKey
from midaz_streaming.mapping.collections import CollectionSource
from midaz_streaming.mapping.columns import resolve_column, resolve_compared_column
from midaz_streaming.mapping.reader import KeyedQuery
from midaz_streaming.orm.compiled_query import get_row_lock_sql

# Separates the locks of shared items from those of parents, which are always taken after them.
_ITEM_SLOT_OFFSET = 1 << 16
_encode_values = msgspec.json.Encoder(enc_hook=str, order="sorted").encode


class ItemState(NamedTuple):
    """As much of a listed row as decides whether a list changed, and whose."""

    # The values of `CollectionSource.link_fields`.
    link: tuple[Any, ...]
    # For the row of a through table: the key of the row that it links to the parent.
    item_key: Any
    # Equal only for equal values of the listed columns.
    digest: object


_UNKNOWN_LINK = ItemState((), None, None)


class ListChanges(NamedTuple):
    """The result of comparing listed rows with their before-images."""

    parent_keys: set[RowKey]
    # The keys of the changed rows that have no link, or of the rows that changed links refer to.
    item_keys: set[RowKey]


class ListedTable(WatchedTable):
    """A table whose rows are in a list of an entity's payload, or link others into that list."""

    def __init__(self, parent: MappedTable, source: CollectionSource, alias: str) -> None:
        super().__init__(source.model, source.model, source.watched)
        self.parent = parent
        self.source = source
        item_field: Any = source.item_field
        self._item_model: Any = item_field.related_model if item_field else self.model
        # Whether its items have listed columns in a table that has no link.
        self.has_shared_items = any(
            issubclass(self._item_model, other.model) and not other.link_fields
            for other in parent.mapping.collection_sources
        )
        link_fields = [*source.link_fields, source.item_field or self.model._meta.pk]
        links = [resolve_column(self.model, field.attname) for field in link_fields]
        compared = [resolve_compared_column(self.model, field) for field in source.fields]
        queryset: QuerySet[Any] = QuerySet(self.model, using=alias).order_by()
        key_field = self.model._meta.pk
        self._link_query = KeyedQuery(queryset, key_field.attname, key_field, links)
        self._state_query = KeyedQuery(queryset, key_field.attname, key_field, links + compared)

    def compare_rows(
        self,
        connection: BaseDatabaseWrapper,
        before_images: Mapping[RowKey, ItemState | None],
        *,
        are_removed: bool = False,
    ) -> ListChanges:
        """Return whose lists a write changed, given the before-images of its rows.

        Raises:
            ReadRefused: The parents cannot be found.
        """
        after_images = {} if are_removed else self.read_states(connection, before_images)
        changed_states: list[ItemState] = []
        for key, before in before_images.items():
            after = after_images.get(key)
            if _UNKNOWN_LINK in (before, after):
                label = self.model._meta.label
                raise ReadRefused(LookupError(f"the parents of a {label} can't be read"))
            if before != after:
                changed_states += filter(None, (before, after))
        item_keys = {state.item_key for state in changed_states}
        if self.source.link_fields:
            links = {state.link for state in changed_states}
            return ListChanges(self._resolve_links(connection, links), item_keys)
        return ListChanges(self.find_parent_keys(connection, item_keys), item_keys)

    def find_parent_keys(
        self, connection: BaseDatabaseWrapper, item_keys: Collection[RowKey]
    ) -> set[RowKey]:
        """Return the parents that list these rows, for a table that has no link of its own."""
        return self._filter_parents(connection, self.source.owner_lookup, item_keys)

    def compute_item_slots(self, item_keys: Iterable[RowKey]) -> set[int]:
        """Return the commit locks that order a change of a shared row against a new link to it."""
        options = self._item_model._meta
        # The tables of a multi-table model share their keys, and so must share their locks.
        root_model = [options.concrete_model, *options.all_parents][-1]
        return {_ITEM_SLOT_OFFSET + slot for slot in compute_lock_slots(root_model, item_keys)}

    def _resolve_links(
        self, connection: BaseDatabaseWrapper, links: set[tuple[Any, ...]]
    ) -> set[RowKey]:
        """Return the primary keys of the parents that `links` refer to."""
        key_field = self.parent.mapping.key_field
        if self.source.content_type_model is None:
            foreign_key: Any = self.source.link_fields[0]
            target_field = foreign_key.target_field
            values = {target_field.to_python(value) for (value,) in links if value is not None}
            if target_field.primary_key:
                return values
            return self._filter_parents(connection, target_field.attname, values)
        content_type = ContentType.objects.db_manager(connection.alias).get_for_model(
            self.source.content_type_model, for_concrete_model=False
        )
        parent_keys = set()
        for object_id, content_type_id in links:
            if content_type_id == content_type.pk and object_id is not None:
                with suppress(ValidationError):  # Such an id refers to no row.
                    parent_keys.add(key_field.to_python(object_id))
        return parent_keys

    def _filter_parents(
        self, connection: BaseDatabaseWrapper, lookup: str, values: Collection[Any]
    ) -> set[RowKey]:
        parents = self.parent.mapping.get_queryset(connection.alias).order_by()
        parent_keys: set[RowKey] = set()
        for batch in batched(values, BATCH_SIZE, strict=False):
            keys = parents.filter(**{f"{lookup}__in": batch}).values_list("pk", flat=True)
            self.parent.run_read(connection, partial(parent_keys.update, keys))
        return parent_keys

    def _build_states(self, rows: Iterable[Sequence[Any]]) -> dict[RowKey, ItemState]:
        link_length = len(self.source.link_fields)
        states = {}
        for key, *values in rows:
            link, (item_key, *listed_values) = values[:link_length], values[link_length:]
            states[key] = ItemState(tuple(link), item_key, hash(_encode_values(listed_values)))
        return states

    def _lock_states(
        self, connection: BaseDatabaseWrapper, keys: Collection[RowKey]
    ) -> dict[RowKey, ItemState]:
        return self._read_states(connection, keys, get_row_lock_sql(connection))

    def _read_states(
        self, connection: BaseDatabaseWrapper, keys: Collection[RowKey], lock: str
    ) -> dict[RowKey, ItemState]:
        rows, errors = self._state_query.fetch_rows(connection, keys, lock)
        return self._build_states(rows) | self._read_links(connection, errors)

    def _read_matching_states(
        self, connection: BaseDatabaseWrapper, queryset: QuerySet[Any], suffix: str
    ) -> dict[RowKey, ItemState]:
        states: dict[RowKey, ItemState] = {}
        query = self._state_query.statement
        for rows, errors in list(query.fetch_matching(connection, queryset, suffix)):
            states |= self._build_states(rows) | self._read_links(connection, errors)
        return states

    def _read_partial_states(
        self, connection: BaseDatabaseWrapper, keys: Collection[RowKey]
    ) -> dict[RowKey, ItemState]:
        try:
            return self.run_read(connection, partial(self._read_links, connection, keys))
        except ReadRefused:
            return dict.fromkeys(keys, _UNKNOWN_LINK)

    def _read_links(
        self, connection: BaseDatabaseWrapper, keys: Collection[RowKey]
    ) -> dict[RowKey, ItemState]:
        """Return states that equal no other, for rows whose listed columns are unreadable."""
        if not keys:
            return {}
        states = self._build_states(self._link_query.fetch_rows(connection, keys).rows)
        return {key: state._replace(digest=object()) for key, state in states.items()}

    def _run_all_reads(self, connection: BaseDatabaseWrapper) -> None:
        self._lock_states(connection, [None])
