"""The resolved mappings, and their compiled queries for each database."""

from collections.abc import Callable
from functools import cache
from itertools import combinations
from typing import Any, cast

from django.core.exceptions import ImproperlyConfigured
from django.db.models import UUIDField, Value

from midaz_streaming.conf import conf
from midaz_streaming.contract.payload import JsonSchema
from midaz_streaming.mapping.base import ModelMapping
from midaz_streaming.mapping.columns import ID
from midaz_streaming.mapping.declarations import (
    DEFAULT_SCHEMA_VERSION,
    TRANSACTION,
    TrackedModel,
    list_tracked_models,
)
from midaz_streaming.mapping.entities import EntityMapping
from midaz_streaming.mapping.reader import RowReader
from midaz_streaming.mapping.transactions import TransactionMapping
from midaz_streaming.mapping.validation import validate_collection_sources, validate_model

_cached_functions: list[Any] = []


def cache_with_mappings[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Cache a function's results until `clear_mapping_caches()`."""
    _cached_functions.append(cached := cache(function))
    return cast(Callable[P, R], cached)


def clear_mapping_caches() -> None:
    for function in _cached_functions:
        function.cache_clear()


@cache_with_mappings
def get_mappings() -> list[ModelMapping]:
    """Resolve every declaration. Raises `ImproperlyConfigured` for one that is not valid."""
    has_entries = conf.transaction_fields or conf.operation_fields or conf.status_values
    if has_entries and not conf.transaction_model:
        raise ImproperlyConfigured(
            "Fields or statuses are mapped, but STREAMING_TRANSACTION_MODEL is empty."
        )
    mappings = list(map(_resolve_mapping, list_tracked_models()))
    # A consumer that swaps its handler for the next major then can't miss a change in between.
    mappings.sort(key=lambda mapping: mapping.major_version)
    transactions = [mapping for mapping in mappings if isinstance(mapping, TransactionMapping)]
    for mapping in transactions:
        mapping.resolve_parent_id([mapping, *transactions])
    for first, second in combinations(mappings, 2):
        _validate_distinct_rows(first, second)
    return mappings


def get_mappings_for_resource(resource: str) -> list[ModelMapping]:
    if mappings := [mapping for mapping in get_mappings() if mapping.resource == resource]:
        return mappings
    resources = ", ".join(sorted({mapping.resource for mapping in get_mappings()})) or "nothing"
    raise ImproperlyConfigured(f"No model is tracked as {resource!r}. Tracked: {resources}.")


def get_mapping_by_label(label: str) -> ModelMapping | None:
    """Return an outbox row's mapping. A row without a label is of the first transaction model."""
    for mapping in get_mappings():
        if mapping.label == label or (not label and mapping.resource == TRANSACTION):
            return mapping
    return None


@cache_with_mappings
def get_reader(mapping: ModelMapping, using: str) -> RowReader:
    return RowReader(mapping, using)


def build_payload_schemas() -> dict[str, list[JsonSchema]]:
    """Return, by catalog key, the distinct payload schemas of the models that publish it."""
    schemas: dict[str, list[JsonSchema]] = {}
    for mapping in get_mappings():
        for event_key, event_type in mapping.event_types.items():
            schema = mapping.build_payload_schema(event_key)
            if schema not in schemas.setdefault(event_type.key, []):
                schemas[event_type.key].append(schema)
    return schemas


def _resolve_mapping(tracked: TrackedModel) -> ModelMapping:
    validate_model(tracked.model)
    if tracked.resource == TRANSACTION:
        return TransactionMapping(tracked)
    mapping = EntityMapping(tracked)
    validate_collection_sources(mapping)
    for event_type in mapping.event_types.values():
        if tracked.schema_version not in (DEFAULT_SCHEMA_VERSION, event_type.schema_version):
            raise ImproperlyConfigured(
                f"{tracked.describe_option('schema_version')} is {tracked.schema_version}, but "
                f"{event_type.key} is already registered as {event_type.schema_version}. One "
                "major has one version, so make them equal."
            )
    return mapping


def _validate_distinct_rows(first: ModelMapping, second: ModelMapping) -> None:
    """Two models may publish one event type only if no consumer can confuse their rows."""
    shared_keys = sorted(first.payloads.keys() & second.payloads.keys())
    if not shared_keys:
        return
    conflict = (
        f"{first.model._meta.label} and {second.model._meta.label} both publish {shared_keys[0]}"
    )
    if first.major_version != second.major_version and first.model is second.model:
        return
    if issubclass(first.model, second.model) or issubclass(second.model, first.model):
        raise ImproperlyConfigured(
            f"{conflict} for the same rows, because they are one model or one inherits from the "
            "other. Remove one of the two from this resource. One model may be tracked twice with "
            "different majors in schema_version."
        )
    namespace = _get_id_namespace(first)
    if namespace is not None and namespace == _get_id_namespace(second):
        raise ImproperlyConfigured(
            f"{conflict}, and their ids could collide. Map the id of one to a UUID field, or give "
            'it a prefix, as in Concat(Value("refund-"), "pk", output_field=CharField()).'
        )


def _get_id_namespace(mapping: ModelMapping) -> list[object] | None:
    """Return the constants in the id, or `None` for a UUID, which collides with nothing."""
    column = mapping.columns[ID]
    if isinstance(column.field, UUIDField):
        return None
    nodes = () if column.lookup else column.expression.flatten()
    return [node.value for node in nodes if isinstance(node, Value)]
