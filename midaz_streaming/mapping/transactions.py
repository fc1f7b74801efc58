"""A model that represents a Midaz transaction, whose events are those of the lifecycle."""

import logging
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from typing import Any

from django.core.exceptions import FieldDoesNotExist, ImproperlyConfigured, ValidationError
from django.db.models import Model, Q, Value

from midaz_streaming.conf import conf
from midaz_streaming.contract import lifecycle, midaz
from midaz_streaming.contract.lifecycle import APPROVED, CANCELED, STATUSES, normalize_status
from midaz_streaming.contract.payload import (
    OBJECT,
    OMIT,
    Payload,
    PayloadKey,
    PayloadKeys,
    PayloadSerializer,
    derive_payload_keys,
)
from midaz_streaming.contract.serialization import serialize_whole_seconds, unwrap_enum
from midaz_streaming.mapping import columns
from midaz_streaming.mapping.base import (
    ModelMapping,
    RowSnapshot,
    RowState,
    Transition,
    Values,
    map_column_indexes,
)
from midaz_streaming.mapping.collections import RelatedCollection, build_collection
from midaz_streaming.mapping.columns import ID, PARENT, STATUS, TENANT, Column
from midaz_streaming.mapping.declarations import PayloadHook, TrackedModel
from midaz_streaming.orm.expressions import has_filtering_manager

logger = logging.getLogger("midaz_streaming")

STATUS_DESCRIPTION = "status.description"
OPERATIONS, METADATA = "operations", "metadata"
_REQUIRED_PATHS = (ID, STATUS, PARENT, "amount", "assetCode")
_NEVER_NONE_PATHS = (ID, STATUS)
_TEXT_TYPES = ("CharField", "TextField", "SlugField", "JSONField")


class StatusMap:
    """Translates the project's stored statuses to Midaz's."""

    def __init__(self, column: Column, statuses: Mapping[object, str], option: str) -> None:
        field: Any = column.field
        self._codes = {
            _parse_stored_status(field, value, option): _parse_status_code(code, option)
            for value, code in statuses.items()
        }
        choices = [unwrap_enum(value) for value, _ in field.flatchoices]
        if type(column.expression) is Value:
            choices = [column.expression.value]
        for value in self._codes:
            if choices and value not in choices:
                raise ImproperlyConfigured(
                    f"{option} maps {value!r}, which is not among the status field's choices: "
                    f"{choices}."
                )
        possible_values = choices or list(self._codes)
        if not choices and field.get_internal_type() in _TEXT_TYPES:
            possible_values.append(APPROVED)
        if APPROVED not in map(self.get_code, possible_values):
            among_choices = f" of {choices}" if choices else ""
            raise ImproperlyConfigured(
                f"The status can never be APPROVED, so no transaction would be published. Set "
                f"{option} to say which stored values{among_choices} mean 'APPROVED' and "
                "'CANCELED'."
            )

    def get_code(self, stored_value: Any) -> str:
        if stored_value in self._codes:
            return self._codes[stored_value]
        code = normalize_status(stored_value)
        # If "paid" is mapped to APPROVED, then a stored "approved" is some other status.
        return "" if code in self._codes.values() else code


def _parse_stored_status(field: Any, value: Any, option: str) -> Any:
    try:
        return unwrap_enum(field.to_python(value))
    except ValidationError:
        raise ImproperlyConfigured(
            f"{option} maps {value!r}, which the status field can't hold. Write each entry as "
            "the stored value and then Midaz's status, as in {2: 'APPROVED'}."
        ) from None


def _parse_status_code(code: object, option: str) -> str:
    if normalize_status(code) not in STATUSES:
        raise ImproperlyConfigured(
            f"{option} maps to {code!r}, which is not one of Midaz's statuses: "
            f"{', '.join(STATUSES)}."
        )
    return normalize_status(code)


class _ObjectMapping:
    """The entries for a transaction or an operation: Midaz's keys, and `metadata.<name>`."""

    def __init__(
        self,
        option: str,
        model: type[Model],
        entries: Mapping[str, Any],
        keys: PayloadKeys,
        defaults: Mapping[str, Any],
    ) -> None:
        self._keys = keys
        self._metadata_keys: dict[str, PayloadKey] = {}
        midaz_entries, metadata_columns = {}, {}
        for path, source in entries.items():
            parent, _, name = str(path).strip().partition(".")
            if parent.lower() != METADATA or not name or "." in name:
                midaz_entries[path] = source
            elif source is not None:
                key, column = columns.resolve_typed_key(f"{option}[{path!r}]", model, name, source)
                self._metadata_keys[name] = key._replace(default=OMIT)
                metadata_columns[f"{METADATA}.{name}"] = column
        self.entries = {**defaults, **columns.normalize_entries(option, midaz_entries, keys)}
        column_keys = {path: key for path, key in keys.items() if key.items is None}
        self.columns = columns.resolve_columns(option, model, self.entries, column_keys)
        self.columns |= metadata_columns

    def build_serializer(self, column_indexes: Mapping[str, int]) -> PayloadSerializer:
        keys = {path: key for path, key in self._keys.items() if path != TENANT}
        if self._metadata_keys:
            return _MetadataSerializer(keys, self._metadata_keys, column_indexes)
        return PayloadSerializer(keys, column_indexes)


class _MetadataSerializer(PayloadSerializer):
    """Adds the values of `metadata.<name>` to the stored metadata, as one more column."""

    def __init__(
        self, keys: PayloadKeys, metadata_keys: PayloadKeys, column_indexes: Mapping[str, int]
    ) -> None:
        super().__init__(keys, {**column_indexes, METADATA: -1})
        self._stored_index = column_indexes.get(METADATA)
        self._mapped_metadata = PayloadSerializer(
            metadata_keys, columns.select_nested_entries(column_indexes, METADATA)
        )

    def serialize_row(self, row: Values) -> Payload:
        stored = None if self._stored_index is None else OBJECT.serialize(row[self._stored_index])
        mapped = self._mapped_metadata.serialize_row(row)
        return super().serialize_row([*row, (stored or {}) | mapped if mapped else stored])


class TransactionMapping(ModelMapping):
    def __init__(self, tracked: TrackedModel) -> None:
        super().__init__(tracked)
        self._option = tracked.describe_option("fields")
        keys = derive_payload_keys(midaz.Transaction)
        self.payloads = dict.fromkeys(lifecycle.STATUS_AFTER, keys)
        self._transaction = _ObjectMapping(
            self._option,
            self.model,
            tracked.fields,
            {**keys, TENANT: PayloadKey()},
            defaults={TENANT: None, OPERATIONS: OPERATIONS},
        )
        self.columns = self._transaction.columns
        relation = self._find_operations_relation()
        self._validate_required_entries(relation)

        status = self.columns[STATUS]._replace(is_output_only=False)
        self.columns[STATUS] = status
        self.state_paths = [STATUS, STATUS_DESCRIPTION]
        self._statuses = StatusMap(status, tracked.statuses, tracked.describe_option("statuses"))
        self.owner, self.watched = self._find_status_owner(status)
        self.collections = {}
        if relation is not None:
            self.collections[OPERATIONS] = self._resolve_operations(relation)

    def compute_state(self, values: Values) -> RowState:
        stored_status, description = values
        detail = None if description is None else str(description) or None
        return RowState(self._statuses.get_code(stored_status), detail)

    def classify_transition(self, transition: Transition) -> list[tuple[str, RowState]]:
        state = transition.after
        old_code = transition.before.code if transition.before else None
        if state is None or old_code == state.code:
            return []
        is_reapproved = old_code == CANCELED and state.code == APPROVED
        if is_reapproved or (old_code == APPROVED and state.code != CANCELED):
            logger.warning(
                "A %s went from %s to %s. Each return to APPROVED publishes transaction.committed, "
                "so a consumer may book it twice.",
                self.model._meta.label,
                old_code,
                state.code.encode("unicode_escape").decode(),
            )
        event_key = lifecycle.classify_status_change(
            old_code, state.code, has_parent=transition.has_parent
        )
        if event_key is None:
            return []
        # While a status holds, its latest description is the committed one.
        for later_state in transition.later:
            if later_state is None or later_state.code != state.code:
                break
            state = later_state
        return [(event_key, state)]

    def infer_event_keys(self, snapshot: RowSnapshot) -> list[str]:
        code = snapshot.state.code if snapshot.state else ""
        old_code = "PENDING" if code == CANCELED else None
        has_parent = snapshot.parent is not None
        event_key = lifecycle.classify_status_change(old_code, code, has_parent=has_parent)
        return [event_key] if event_key else []

    def get_placeholder_event_key(self, *, created: bool) -> str:
        return lifecycle.POSTED if created else lifecycle.COMMITTED

    def build_payload(
        self, event_key: str, snapshot: RowSnapshot, state: RowState, time: datetime
    ) -> Payload:
        if snapshot.error:
            raise snapshot.error
        payload = self._serializer.serialize_row(snapshot.row)
        payload["status"] = {"code": state.code, "description": state.detail}
        for name in ("createdAt", "updatedAt"):
            if not payload[name]:
                payload[name] = serialize_whole_seconds(time)
        self.replace_collections(event_key, payload, snapshot)
        return payload

    def replace_collections(self, event_key: str, payload: Payload, snapshot: RowSnapshot) -> None:
        operations = payload[OPERATIONS] = []
        for rows in snapshot.lists:
            for row in rows:
                operation = self._operation_serializer.serialize_row(row)
                operation["transactionId"] = operation["transactionId"] or payload[ID]
                operation["createdAt"] = operation["createdAt"] or payload["createdAt"]
                operation["updatedAt"] = operation["updatedAt"] or payload["updatedAt"]
                operations.append(operation)

    def resolve_parent_id(self, mappings: list[TransactionMapping]) -> None:
        """Refer to a parent by its published id, which need not be the foreign key's value."""
        parent = self.columns.get(PARENT)
        foreign_key = self._find_field(parent.lookup) if parent else None
        if parent is None or foreign_key is None or not foreign_key.is_relation:
            return
        parent_ids = [
            mapping.columns[ID]
            for mapping in mappings
            if issubclass(mapping.model, foreign_key.related_model)
        ]
        if not parent_ids or parent_ids[0].field == parent.field:
            return
        if not parent_ids[0].lookup:
            raise ImproperlyConfigured(
                f"The parent's id is an expression, so {self._option}[{PARENT!r}] must be an "
                "expression too, which gives the same text as the parent's id."
            )
        entries = {PARENT: f"{foreign_key.name}__{parent_ids[0].lookup}"}
        self.columns |= columns.resolve_columns(
            self._option, self.model, entries, {PARENT: PayloadKey()}
        )

    @cached_property
    def _serializer(self) -> PayloadSerializer:
        return self._transaction.build_serializer(self.column_indexes)

    def _list_hooks(self) -> list[PayloadHook]:
        hooks = super()._list_hooks()
        return [*hooks, conf.payload_hook] if conf.payload_hook else hooks

    def _resolve_operations(self, relation: Any) -> RelatedCollection:
        tracked, model = self.tracked, relation.related_model
        operation = _ObjectMapping(
            tracked.describe_option("operation_fields"),
            model,
            tracked.operation_fields,
            derive_payload_keys(midaz.Operation),
            defaults={"transactionId": None},
        )
        self._operation_serializer = operation.build_serializer(
            map_column_indexes(operation.columns)
        )
        option = tracked.describe_option("operation_filter")
        is_unspecified = tracked.operation_filter is ... and "deletedAt" not in operation.columns
        if is_unspecified and has_filtering_manager(model):
            raise ImproperlyConfigured(
                f"The default manager of {model._meta.label} hides rows, which would be "
                f"published as live operations. Set {option} to a Q that leaves them out, or to "
                "None to list them all, or map deletedAt."
            )
        condition = tracked.operation_filter if isinstance(tracked.operation_filter, Q) else None
        with columns.report_invalid_option(option, model):
            return build_collection(self.model, relation, operation.columns, condition)

    def _validate_required_entries(self, relation: Any) -> None:
        """Raise one error that names every missing entry."""
        entries = self._transaction.entries
        instructions = []
        for path in _REQUIRED_PATHS:
            may_be_none = path not in _NEVER_NONE_PATHS
            if path not in self.columns and not (may_be_none and path in entries):
                alternative = ", or to None" if may_be_none else ""
                instructions.append(
                    f"Set {self._option}[{path.removesuffix('.code')!r}] to a field's name or "
                    f"lookup{alternative}: there is no usable field "
                    f"{columns.list_default_lookups(path)[0]!r}."
                )
        if entries[OPERATIONS] is not None and relation is None:
            names = [related.name for related in self._list_reverse_foreign_keys()]
            instructions.append(
                f"Set {self._option}['operations'] to one of {names}, or to None: there is no "
                f"reverse foreign key {entries[OPERATIONS]!r}."
            )
        if instructions:
            raise ImproperlyConfigured(
                "\n\t".join([f"{self.model._meta.label} needs a mapping.", *instructions])
            )

    def _find_status_owner(self, status: Column) -> tuple[type[Model], frozenset[str] | None]:
        """Return the model through which the status is written, and by which field names."""
        field = self._find_field(status.lookup.partition("__")[0])
        if field and field.concrete and not field.generated:
            return field.model, columns.list_field_names([field])
        if type(status.expression) is Value:  # An append-only ledger: only inserts matter.
            return self.model, frozenset()
        if not status.source_fields:
            raise ImproperlyConfigured(
                f"{self._option}['status'] must be a constant, or depend on a column of "
                f"{self.model._meta.label}, because only writes to that model are seen."
            )
        return self.model, None

    def _find_operations_relation(self) -> Any:
        name = self._transaction.entries[OPERATIONS]
        for relation in self._list_reverse_foreign_keys():
            if str(name).strip() in (relation.name, relation.get_accessor_name()):
                return relation
        return None

    def _list_reverse_foreign_keys(self) -> list[Any]:
        return [related for related in self.model._meta.related_objects if related.one_to_many]

    def _find_field(self, name: str) -> Any:
        try:
            return self.model._meta.get_field(name)
        except FieldDoesNotExist:
            return None
