"""Resolves an entity's payloads: Midaz's keys for one of its resources, else the mapped ones."""

from typing import Any, NamedTuple

from django.core.exceptions import ImproperlyConfigured

from midaz_streaming.contract import midaz, payload
from midaz_streaming.contract.payload import SCALAR_ITEM, PayloadKey, PayloadKeys
from midaz_streaming.mapping.collections import (
    RelatedCollection,
    build_collection,
    find_to_many_relation,
)
from midaz_streaming.mapping.columns import (
    ID,
    TENANT,
    Column,
    list_default_lookups,
    normalize_entries,
    resolve_columns,
    resolve_typed_key,
    select_nested_entries,
)
from midaz_streaming.mapping.declarations import CREATED, DELETED, TrackedModel


class EntityPayloads(NamedTuple):
    #: By event key.
    payloads: dict[str, PayloadKeys]
    columns: dict[str, Column]
    collections: dict[str, RelatedCollection]


def resolve_entity_payloads(tracked: TrackedModel) -> EntityPayloads:
    if tracked.is_midaz_resource:
        resolved = _resolve_midaz_payloads(tracked)
    else:
        resolved = _resolve_custom_payloads(tracked)
    if ID not in resolved.columns:  # The subject needs it, even if no payload has it.
        resolved.columns.update(resolve_columns("", tracked.model, {}, {ID: PayloadKey()}))
    return resolved


def _resolve_midaz_payloads(tracked: TrackedModel) -> EntityPayloads:
    resource, option = tracked.resource, tracked.describe_option("fields")
    midaz_names = midaz.list_event_names(resource)
    # An event that Midaz lacks shows the whole row, as `created` does.
    default_name = CREATED if CREATED in midaz_names else midaz_names[0]
    payloads = {
        f"{resource}.{name}": midaz.get_payload_keys(
            f"{resource}.{name if name in midaz_names else default_name}"
        )
        for name in tracked.event_names
    }
    keys = {ID: PayloadKey(), TENANT: PayloadKey()}
    for event_keys in payloads.values():
        keys |= event_keys
    item_paths = [f"{path}.{name}" for path, key in keys.items() for name in key.items or ()]
    hint = (
        f" {resource!r} is one of Midaz's resources, whose payloads have only Midaz's keys. For "
        "keys of your own, pick another resource name."
    )
    entries = {TENANT: None} | normalize_entries(option, tracked.fields, [*keys, *item_paths], hint)

    collections = {}
    for path, key in keys.items():
        is_list = key.items or key.value_type is payload.TEXT_LIST
        if is_list and (collection := _resolve_midaz_collection(tracked, entries, path, key)):
            collections[path] = collection
    column_keys = {
        path: key for path, key in keys.items() if path not in collections and not key.items
    }
    columns = resolve_columns(option, tracked.model, entries, column_keys)
    for event_key in payloads:
        for path in midaz.get_subject_keys(event_key):
            if path != ID and path not in columns:
                raise ImproperlyConfigured(
                    f"Set {option}[{path!r}] to the field that holds it. It can't be left out, "
                    "because the event's subject (ce-subject) is made from it."
                )
    return EntityPayloads(payloads, columns, collections)


def _resolve_midaz_collection(
    tracked: TrackedModel, entries: dict[str, Any], path: str, key: PayloadKey
) -> RelatedCollection | None:
    """Return `None` if the list is not mapped, or is stored in a column."""
    model, option = tracked.model, tracked.describe_option("fields")
    source = entries.get(path, list_default_lookups(path)[-1])
    relation = find_to_many_relation(model, source)
    if relation is None and path not in entries and path.endswith("Ids"):
        source = f"{source.removesuffix('_ids')}s"
        relation = find_to_many_relation(model, source)
    if relation is None:
        if key.items and entries.get(path) is not None:
            raise ImproperlyConfigured(
                f"{option}[{path!r}] is a list in the payload, so it must name a relation to many "
                "rows: a reverse foreign key or a many-to-many field."
            )
        return None
    if key.items:
        item_keys, item_entries = key.items, select_nested_entries(entries, path)
        if "relatedPartyId" in item_keys:
            item_entries.setdefault("relatedPartyId", "pk")
    else:
        item_keys, item_entries = {SCALAR_ITEM: PayloadKey()}, _build_scalar_entries(source)
    columns = resolve_columns(option, relation.related_model, item_entries, item_keys)
    return build_collection(model, relation, columns)


def _resolve_custom_payloads(tracked: TrackedModel) -> EntityPayloads:
    """Each key has the type of its field, and is `null` when it has no value."""
    model, option = tracked.model, tracked.describe_option("fields")
    entries = {ID: "pk"} | {str(path).strip(): source for path, source in tracked.fields.items()}
    entries = {path: source for path, source in entries.items() if source is not None}
    keys, columns, collections = {}, {}, {}
    for path, source in entries.items():
        _validate_path(tracked, entries, path)
        if path.rpartition(".")[0] in entries:  # It is a key of a list's items.
            continue
        if relation := find_to_many_relation(model, source):
            item_keys, item_columns = {}, {}
            item_entries = select_nested_entries(entries, path) or _build_scalar_entries(source)
            for name, item_source in item_entries.items():
                item_path = f"{path}.{name}".removesuffix(".")
                item_keys[name], item_columns[name] = resolve_typed_key(
                    f"{option}[{item_path!r}]", relation.related_model, name, item_source
                )
            collections[path] = build_collection(model, relation, item_columns)
            keys[path] = PayloadKey(payload.JSON, (), items=item_keys)
        else:
            keys[path], columns[path] = resolve_typed_key(
                f"{option}[{path!r}]", model, path, source
            )
    keys.pop(TENANT, None)
    if ID in keys:  # A row without an id is parked.
        keys[ID] = keys[ID]._replace(nullable=False)
    deleted_keys = _select_deleted_keys(tracked, keys)
    payloads: dict[str, PayloadKeys] = {
        f"{tracked.resource}.{name}": deleted_keys if name == DELETED else keys
        for name in tracked.event_names
    }
    return EntityPayloads(payloads, columns, collections)


def _validate_path(tracked: TrackedModel, entries: dict[str, Any], path: str) -> None:
    option = tracked.describe_option("fields")
    if not all(path.split(".")) or path.count(".") > 1 or path.startswith("#"):
        raise ImproperlyConfigured(
            f"{option} has the key {path!r}. A key is a name such as 'city', or two names "
            "with a dot between them such as 'address.city', and can't start with #."
        )
    parent = path.rpartition(".")[0]
    parent_source = entries.get(parent)
    if parent_source is not None and not find_to_many_relation(tracked.model, parent_source):
        raise ImproperlyConfigured(
            f"{option} has both {parent!r} and {path!r}, but {parent!r} can't be a single "
            "value and an object at once. Remove or rename one of them."
        )


def _select_deleted_keys(tracked: TrackedModel, keys: PayloadKeys) -> PayloadKeys:
    names = {name for path in keys for name in (path, path.partition(".")[0])}
    for name in tracked.deleted_fields:
        if name not in names:
            raise ImproperlyConfigured(
                f"{tracked.describe_option('deleted_fields')} has {name!r}, which is not one of "
                f"the payload's keys: {', '.join(sorted(names))}."
            )
    deleted_keys = {}
    for path, key in keys.items():
        if path == ID:
            deleted_keys[path] = key
        elif path in tracked.deleted_fields or path.partition(".")[0] in tracked.deleted_fields:
            # A repair has no values for a row that is gone.
            deleted_keys[path] = key._replace(nullable=key.items is None)
    return deleted_keys


def _build_scalar_entries(source: object) -> dict[str, Any]:
    """`tags__name` lists the name of each related row, and `tags` its primary key."""
    return {SCALAR_ITEM: str(source).strip().partition("__")[2] or "pk"}
