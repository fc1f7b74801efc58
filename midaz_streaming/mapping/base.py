"""How a model represents a resource: what is read from a row, and which changes are events."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from hashlib import blake2b
from typing import Any, NamedTuple

import msgspec
from django.db.models import Model, QuerySet

from midaz_streaming.contract import headers, payload
from midaz_streaming.contract.catalog import EventType, catalog
from midaz_streaming.contract.payload import JsonSchema, Payload, PayloadKey, PayloadKeys
from midaz_streaming.mapping.collections import CollectionSource, RelatedCollection
from midaz_streaming.mapping.columns import ID, PARENT, TENANT, Column, resolve_columns
from midaz_streaming.mapping.declarations import PayloadHook, TrackedModel
from midaz_streaming.mapping.serializers import AnyField
from midaz_streaming.orm.expressions import describe_expression
from midaz_streaming.orm.querysets import bypass_cache

__all__ = [
    "PARENT",
    "TENANT",
    "ModelMapping",
    "RowKey",
    "RowSnapshot",
    "RowState",
    "Transition",
    "Values",
    "map_column_indexes",
]

type RowKey = Any  # A value of the tracked model's primary key.
type Values = Sequence[Any]


class RowState(NamedTuple):
    """The part of a row that decides which events a write has."""

    #: A transaction's status, or which of an entity's conditions hold.
    code: str
    #: The status's description, or a digest of an entity's compared values.
    detail: str | None = None
    #: An entity's published id, if a write can change it without changing the primary key.
    id: str | None = None


class RowSnapshot(msgspec.Struct):
    """A row's columns and those of its lists, or the error of reading them."""

    state: RowState | None
    parent: object = None
    id: object = None
    tenant: object = None
    #: The primary key, and then the value of each of `ModelMapping.paths`.
    row: Values = ()
    #: The rows of each of `ModelMapping.collections`.
    lists: Sequence[list[Values]] = ()
    error: Exception | None = None
    #: A hash of the values of `ModelMapping.marks`, which are read only around a delete.
    marks: int | None = None


class Transition(msgspec.Struct):
    """One write to one row. A state of `None` means that there was no row."""

    before: RowState | None
    after: RowState | None
    #: The state after each later write of this commit.
    later: Iterable[RowState | None] = ()
    #: Whether the write was a delete that a trigger turned into a soft deletion.
    marked: bool = False
    has_earlier_change: bool = False
    has_parent: bool = False


class ModelMapping(ABC):
    """A `track()` call, resolved against its model. The constructor raises if it is not valid."""

    #: The keys of each event's payload, by event key.
    payloads: dict[str, PayloadKeys]
    #: By payload path. An entity's state has internal paths, which start with `#`.
    columns: dict[str, Column]
    collections: dict[str, RelatedCollection]
    #: The paths whose values `compute_state` takes.
    state_paths: list[str]
    #: The model, or the ancestor of it, through which a write can cause an event.
    owner: type[Model]
    #: The names of the fields by which it can. `None` means any.
    watched: frozenset[str] | None
    watches_deletes = False
    #: The columns in which a trigger might mark a soft deletion, if `deleted=` names none.
    marks: Sequence[Column] = ()
    #: The other tables whose writes cause `updated_event_key`.
    collection_sources: Sequence[CollectionSource] = ()
    updated_event_key: str | None = None
    #: The top-level payload keys that can't change without an `updated` event.
    compared_keys: frozenset[str] = frozenset()

    def __init__(self, tracked: TrackedModel) -> None:
        self.tracked = tracked
        self.model = tracked.model
        self.resource = tracked.resource
        self.major_version = headers.get_major_version(tracked.schema_version)
        #: Identifies the mapping in stored outbox rows.
        self.label = f"{self.model._meta.label_lower}:{self.resource}"
        if self.major_version != 1:
            self.label += f".v{self.major_version}"
        self._catalog_keys = {entry.event_key: entry.key for entry in tracked.build_event_types()}

    @abstractmethod
    def compute_state(self, values: Values) -> RowState:
        """Return the state of a row from its values of `state_paths`."""

    @abstractmethod
    def classify_transition(self, transition: Transition) -> list[tuple[str, RowState]]:
        """Return the event keys of a write, each with the state that its payload shows."""

    @abstractmethod
    def infer_event_keys(self, snapshot: RowSnapshot) -> list[str]:
        """Return the event keys that a stored row implies, without its history."""

    @abstractmethod
    def build_payload(
        self, event_key: str, snapshot: RowSnapshot, state: RowState, time: datetime
    ) -> Payload:
        """Return a payload from before the hook, or raise why the row can't be serialized.

        `time` replaces the times that Midaz's payloads require and the model lacks.
        """

    @abstractmethod
    def replace_collections(self, event_key: str, payload: Payload, snapshot: RowSnapshot) -> None:
        """Overwrite the lists in `payload` with those of `snapshot`."""

    @abstractmethod
    def get_placeholder_event_key(self, *, created: bool) -> str:
        """Return the event key under which a write is parked if its row can't be read."""

    def get_custom_subject(self, event_key: str, payload: Payload) -> str | None:
        """Return the event's subject if that is not the row's id."""
        return None

    def replace_id(self, snapshot: RowSnapshot, row_id: str) -> RowSnapshot:
        """Return a copy of `snapshot` that is published under `row_id`."""
        row = list(snapshot.row)
        if row:
            row[self.column_indexes[ID]] = row_id
        return msgspec.structs.replace(snapshot, id=row_id, row=row)

    @property
    def event_types(self) -> dict[str, EventType]:
        """The catalog's entry for each event key, in this mapping's major version."""
        return {event_key: catalog[key] for event_key, key in self._catalog_keys.items()}

    @cached_property
    def payload_hook(self) -> PayloadHook | None:
        """A function that runs the project's hooks on a payload, and returns the result."""
        hooks = self._list_hooks()

        def run_hooks(payload: Payload) -> Any:
            for hook in hooks:
                result = hook(payload)
                if result is not None:
                    payload = result
            return payload

        return run_hooks if hooks else None

    @cached_property
    def key_field(self) -> AnyField:
        return self.owner._meta.pk

    @cached_property
    def paths(self) -> list[str]:
        """The paths that a row has after its key. An unmapped state path is selected as NULL."""
        return list(dict.fromkeys([*self.state_paths, *self.columns]))

    @cached_property
    def column_indexes(self) -> dict[str, int]:
        """The index in `RowSnapshot.row` of each mapped path."""
        indexes = map_column_indexes(self.paths)
        return {path: indexes[path] for path in self.columns}

    @property
    def tables(self) -> list[type[Model]]:
        return [self.model, *(item.queryset.model for item in self.collections.values())]

    @cached_property
    def key_fingerprints(self) -> dict[str, str]:
        """A digest of each top-level payload key's source and type, equal in every process."""
        descriptions: dict[str, dict[str, object]] = {}
        for keys in self.payloads.values():
            for path in keys:
                description = self._describe_key(path)
                descriptions.setdefault(path.partition(".")[0], {})[path] = description
        hooks = self._list_hooks()
        return {name: _compute_fingerprint(parts, hooks) for name, parts in descriptions.items()}

    def build_payload_schema(self, event_key: str) -> JsonSchema:
        return payload.build_object_schema(self.payloads[event_key])

    def describe_path(self, path: str) -> str:
        """Return the option that fills one of `columns`, for an error message."""
        if path.startswith("#"):
            return self.tracked.describe_option(path.removeprefix("#"))
        return f"{self.tracked.describe_option('fields')}[{path!r}]"

    def find_time_column(self, path: str) -> Column | None:
        """Return the column of `createdAt` or `updatedAt`, even if no payload has that key."""
        if path in self.columns:
            return self.columns[path]
        return resolve_columns("", self.model, {}, {path: PayloadKey(payload.DATE_TIME)}).get(path)

    def get_queryset(self, using: str) -> QuerySet[Any]:
        """Return every stored row, bypassing the project's managers and query cache."""
        return bypass_cache(QuerySet(self.model, using=using))

    def _list_hooks(self) -> list[PayloadHook]:
        return [self.tracked.payload_hook] if self.tracked.payload_hook else []

    def _describe_key(self, path: str) -> object:
        collection = self.collections.get(path)
        if collection is None:
            # A transaction's `metadata` also has the columns of `metadata.<name>`.
            return _describe_columns(
                {
                    name: column
                    for name, column in self.columns.items()
                    if name == path or name.startswith(f"{path}.")
                }
            )
        return [
            collection.relation.name,
            collection.queryset.model._meta.ordering,
            self.tracked.operation_filter,
            _describe_columns(collection.columns),
        ]


def map_column_indexes(paths: Iterable[str]) -> dict[str, int]:
    """Return the index of each path in a row that starts with its key."""
    return {path: index for index, path in enumerate(paths, start=1)}


def _describe_columns(columns: Mapping[str, Column]) -> dict[str, object]:
    return {
        path: [
            column.lookup or column.source,
            column.serializer.value_type.schema if column.serializer else None,
            column.field.get_internal_type(),
        ]
        for path, column in columns.items()
    }


def _compute_fingerprint(*values: object) -> str:
    return blake2b(describe_expression(values).encode(), digest_size=8).hexdigest()
