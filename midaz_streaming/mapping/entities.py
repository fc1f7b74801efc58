"""A model whose rows are created, updated and deleted, and enter named conditions."""

from collections.abc import Iterable
from datetime import datetime
from hashlib import blake2b
from typing import Any

import msgspec
from django.core.exceptions import ImproperlyConfigured
from django.db.models import Q

from midaz_streaming.contract import midaz
from midaz_streaming.contract.payload import (
    OMIT,
    SCALAR_ITEM,
    WHOLE_SECONDS,
    Payload,
    PayloadKey,
    PayloadSerializer,
)
from midaz_streaming.contract.serialization import serialize_whole_seconds
from midaz_streaming.mapping import columns
from midaz_streaming.mapping.base import (
    ModelMapping,
    RowSnapshot,
    RowState,
    Transition,
    Values,
    map_column_indexes,
)
from midaz_streaming.mapping.collections import list_collection_sources
from midaz_streaming.mapping.columns import ID, Column
from midaz_streaming.mapping.declarations import (
    CREATED,
    DELETED,
    STANDARD_EVENT_NAMES,
    UPDATED,
    TrackedModel,
)
from midaz_streaming.mapping.entity_payloads import resolve_entity_payloads
from midaz_streaming.mapping.serializers import AnyField

# They only record when something else happened, so a change of these alone is not an update.
_BOOKKEEPING_PATHS = ("updatedAt", "deletedAt")
_UNBOUNDED_TYPES = ("TextField", "BinaryField", "JSONField")
_DIGEST_ENCODER = msgspec.json.Encoder(enc_hook=str, order="sorted")
_HARD_DELETED = RowState("gone")
_MET, _NOT_MET = "1", "0"


class EntityMapping(ModelMapping):
    """A state's code has one digit for the `deleted` condition, then one for each named event."""

    watches_deletes = True

    def __init__(self, tracked: TrackedModel) -> None:
        super().__init__(tracked)
        self._event_keys = {name: f"{self.resource}.{name}" for name in tracked.event_names}
        self._condition_names = [
            name for name in self._event_keys if name not in STANDARD_EVENT_NAMES
        ]
        self._is_midaz_resource = tracked.is_midaz_resource
        self.updated_event_key = self._event_keys.get(UPDATED)
        self.payloads, self.columns, self.collections = resolve_entity_payloads(tracked)
        self.deleted_condition = self._find_deleted_condition()
        if self.deleted_condition is None:
            self.marks = [
                columns.resolve_text_column(self.model, field)
                for field in self.model._meta.concrete_fields
                if field.get_internal_type() not in _UNBOUNDED_TYPES
            ]
        if self.updated_event_key:
            self.compared_keys = self._find_compared_keys(self.updated_event_key)
            self.collection_sources = [
                source
                for collection in self.collections.values()
                for source in list_collection_sources(self.model, collection)
            ]
        self._add_state_columns()
        self._build_serializers()

    def compute_state(self, values: Values) -> RowState:
        code = "".join([_MET if value else _NOT_MET for value in values[self._condition_slice]])
        digest = blake2b(_DIGEST_ENCODER.encode(values[self._compared_slice]), digest_size=12)
        row_id = str(values[-1]) if self._has_mutable_id and values[-1] is not None else None
        return RowState(code, digest.hexdigest(), row_id)

    def classify_transition(self, transition: Transition) -> list[tuple[str, RowState]]:
        before, after = transition.before, transition.after
        is_live_after = is_live(after) and not transition.marked
        names = []
        if is_live_after != is_live(before):
            names.append(CREATED if is_live_after else DELETED)
        elif is_live_after and before and before != after and not transition.has_earlier_change:
            # The commit's first change stands for all of them, unless the row ends as it began.
            states = [after, *transition.later]
            if all(map(is_live, states)) and before.detail != (states[-1] or before).detail:
                names.append(UPDATED)
        if self._condition_names:
            met_before = self._list_met_conditions(before)
            names += [name for name in self._list_met_conditions(after) if name not in met_before]
        state = after or _HARD_DELETED
        return [(self._event_keys[name], state) for name in names if name in self._event_keys]

    def infer_event_keys(self, snapshot: RowSnapshot) -> list[str]:
        if not is_live(snapshot.state):
            return []
        return [key for key, _ in self.classify_transition(Transition(None, snapshot.state))]

    def get_placeholder_event_key(self, *, created: bool) -> str:
        first_key = next(iter(self._event_keys.values()))
        return self._event_keys.get(CREATED if created else UPDATED, first_key)

    def build_payload(
        self, event_key: str, snapshot: RowSnapshot, state: RowState, time: datetime
    ) -> Payload:
        row = snapshot.row
        if snapshot.error:
            if snapshot.id is None or not self.payloads[event_key].keys() <= {ID}:
                raise snapshot.error
            row = self._build_empty_row(snapshot.id)
        payload = self._serializers[event_key].serialize_row(row)
        if self.collections:
            self.replace_collections(event_key, payload, snapshot)
        if self._is_midaz_resource:
            self._fill_midaz_fallbacks(event_key, payload, state, time)
        return payload

    def build_missing_row_payload(self, row_id: str, time: datetime) -> Payload:
        """Return the `deleted` payload of a row of which only the id is known."""
        lists: list[list[Values]] = [[] for _ in self.collections]
        snapshot = RowSnapshot(None, id=row_id, row=self._build_empty_row(row_id), lists=lists)
        return self.build_payload(self._event_keys[DELETED], snapshot, _HARD_DELETED, time)

    def replace_collections(self, event_key: str, payload: Payload, snapshot: RowSnapshot) -> None:
        keys = self.payloads[event_key]
        for index, path in enumerate(self.collections):
            if path not in keys:
                continue
            serializer = self._item_serializers[path]
            items: list[Any] = list(map(serializer.serialize_row, snapshot.lists[index]))
            if SCALAR_ITEM in self.collections[path].columns:
                items = [item[SCALAR_ITEM] for item in items]
            parent, _, name = path.rpartition(".")
            values = payload.setdefault(parent, {}) if parent else payload
            default = keys[path].default
            if items or default == ():
                values[name] = items
            elif default is OMIT:
                values.pop(name, None)
            else:
                values[name] = default

    def get_custom_subject(self, event_key: str, payload: Payload) -> str | None:
        paths = self._subject_paths.get(event_key)
        return ":".join([payload[path] for path in paths]) if paths else None

    def _find_deleted_condition(self) -> Q | None:
        deleted_at = self.columns.get("deletedAt")
        if (
            self.tracked.deleted is None
            and deleted_at
            and deleted_at.lookup
            and deleted_at.field.null
        ):
            return Q(**{f"{deleted_at.lookup}__isnull": False})
        return self.tracked.deleted

    def _find_compared_keys(self, updated_event_key: str) -> frozenset[str]:
        is_compared: dict[str, bool] = {}
        # Some of Midaz's keys are only in `created`, but a change of one is still an update.
        created_keys = self.payloads.get(f"{self.resource}.{CREATED}", {})
        for path, key in {**created_keys, **self.payloads[updated_event_key]}.items():
            if path in self.collections:
                is_local = all(
                    item.is_row_local for item in self.collections[path].columns.values()
                )
            else:
                is_local = path not in self.columns or self.columns[path].is_row_local
            is_time = path in _BOOKKEEPING_PATHS or key.value_type is WHOLE_SECONDS
            name = path.partition(".")[0]
            is_compared[name] = is_compared.get(name, True) and is_local and not is_time
        return frozenset(name for name in is_compared if is_compared[name])

    def _add_state_columns(self) -> None:
        """Select the conditions, then the compared fields, then the id if a write can change it."""
        options = {"deleted": self.deleted_condition}
        options |= {f"facts[{name!r}]": self.tracked.facts[name] for name in self._condition_names}
        conditions = {
            f"#{option}": self._resolve_condition(option, condition)
            for option, condition in options.items()
        }
        compared_fields: set[AnyField] = set()
        for path, column in self.columns.items():
            if self.updated_event_key and path not in _BOOKKEEPING_PATHS:
                compared_fields.update(_exclude_primary_keys(column.source_fields))
        compared = {
            f"#column {field.attname}": columns.resolve_compared_column(self.model, field)
            for field in sorted(compared_fields)
        }
        id_fields = _exclude_primary_keys(self.columns[ID].source_fields)

        state_columns = conditions | compared
        self._condition_slice = slice(len(conditions))
        self._compared_slice = slice(len(conditions), len(state_columns))
        self.state_paths = list(state_columns)
        self.columns |= state_columns
        self._has_mutable_id = bool(id_fields)
        if self._has_mutable_id:
            self.state_paths.append(ID)

        watched_fields = compared_fields.union(
            id_fields, *(condition.source_fields for condition in conditions.values())
        )
        self.watched = columns.list_field_names(watched_fields)
        # A column of a parent table can be written through the parent's model.
        self.owner = self.model
        for field in watched_fields:
            if issubclass(self.owner, field.model):
                self.owner = field.model

    def _build_serializers(self) -> None:
        self._serializers = {}
        self._item_serializers = {}
        for event_key, keys in self.payloads.items():
            row_keys = dict(keys)
            for path in keys.keys() & self.collections.keys():
                row_keys[path] = keys[path]._replace(default=None)  # Reserves its wire position.
                self._item_serializers[path] = PayloadSerializer(
                    keys[path].items or {SCALAR_ITEM: PayloadKey()},
                    map_column_indexes(self.collections[path].columns),
                )
            self._serializers[event_key] = PayloadSerializer(row_keys, self.column_indexes)
        self._subject_paths = {
            event_key: paths
            for event_key in self.payloads
            if (paths := midaz.get_subject_keys(event_key)) != [ID]
        }
        self._time_paths = {
            event_key: [path for path, key in keys.items() if key.value_type is WHOLE_SECONDS]
            for event_key, keys in self.payloads.items()
        }

    def _build_empty_row(self, row_id: object) -> Values:
        row: list[object] = [None] * (1 + len(self.paths))
        row[self.column_indexes[ID]] = row_id
        return row

    def _fill_midaz_fallbacks(
        self, event_key: str, payload: Payload, state: RowState, time: datetime
    ) -> None:
        for path in self._time_paths[event_key]:
            if not payload[path]:
                payload[path] = serialize_whole_seconds(time)
        if payload.get("deletionType") == "":
            payload["deletionType"] = "hard" if state == _HARD_DELETED else "soft"

    def _list_met_conditions(self, state: RowState | None) -> list[str]:
        digits = state.code[1:] if state else ""
        return [
            name
            for name, digit in zip(self._condition_names, digits, strict=False)
            if digit == _MET
        ]

    def _resolve_condition(self, name: str, condition: Q | None) -> Column:
        option = self.tracked.describe_option(name)
        with columns.report_invalid_option(option, self.model):
            column = columns.resolve_condition(self.model, condition)
        if condition and not column.source_fields:
            raise ImproperlyConfigured(
                f"{option} must depend on a column of {self.model._meta.label}, because only "
                "writes to that model are seen."
            )
        return column


def is_live(state: RowState | None) -> bool:
    """Return whether an entity's row exists and is not soft-deleted."""
    return state is not None and not state.code.startswith(_MET)


def _exclude_primary_keys(fields: Iterable[AnyField]) -> list[AnyField]:
    return [field for field in fields if not field.primary_key]
