"""Compares a saved manifest or AsyncAPI document with the current one, for breaking changes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from midaz_streaming.contract import headers
from midaz_streaming.contract.manifest import Document
from midaz_streaming.contract.payload import JsonSchema

_JSON_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number"}
# Two strings differ in type if they differ in one of these keywords.
_FORMAT_KEYWORDS = ("format", "contentEncoding", "pattern")
_ANY_TYPE = "any JSON value"


class VersionedEvent(NamedTuple):
    event_key: str
    major: int


class Comparison(NamedTuple):
    breaking_changes: list[str]
    #: The saved majors that a higher major has replaced, which is a deliberate change.
    replaced_versions: list[str]


class _KeyType(NamedTuple):
    """What a consumer may assume about the value at one path of a payload."""

    names: frozenset[str]
    is_nullable: bool
    is_required: bool
    parent_path: str


def compare_manifests(saved: Document, current: Document) -> Comparison:
    """A manifest has no payloads, so every major that is no longer published is breaking."""
    changes = list(_compare_topics(saved["topic"], current["topic"]))
    current_events = _list_manifest_events(current)
    for event in sorted(_list_manifest_events(saved) - current_events):
        changes.append(_describe_missing_event(event, current_events))
    return Comparison(changes, [])


def compare_asyncapi_documents(saved: Document, current: Document) -> Comparison:
    """Compare the events, and the payloads of each major that both documents have."""
    saved_topic, current_topic = (
        document["channels"]["facts"]["address"] for document in (saved, current)
    )
    comparison = Comparison(list(_compare_topics(saved_topic, current_topic)), [])
    current_schemas = _index_payload_schemas(current)
    for event, schema in sorted(_index_payload_schemas(saved).items()):
        if event in current_schemas:
            saved_keys = _flatten_schema(saved, schema)
            current_keys = _flatten_schema(current, current_schemas[event])
            name = event.event_key if event.major == 1 else f"{event.event_key}.v{event.major}"
            for change in _compare_keys(saved_keys, current_keys):
                comparison.breaking_changes.append(f"{name}: {change}")
        elif any(other.event_key == event.event_key and other > event for other in current_schemas):
            comparison.replaced_versions.append(_describe_missing_event(event, {*current_schemas}))
        else:
            comparison.breaking_changes.append(_describe_missing_event(event, {*current_schemas}))
    return comparison


def _compare_topics(saved_topic: str, current_topic: str) -> Iterator[str]:
    if saved_topic != current_topic:
        yield f"every event moved from {saved_topic} to {current_topic}"


def _describe_missing_event(event: VersionedEvent, current_events: set[VersionedEvent]) -> str:
    majors = sorted(other.major for other in current_events if other.event_key == event.event_key)
    if not majors:
        return f"{event.event_key} is no longer published"
    listed = ", ".join(map(str, majors))
    return f"{event.event_key} changed its major version from {event.major} to {listed}"


def _list_manifest_events(manifest: Document) -> set[VersionedEvent]:
    return {
        VersionedEvent(entry["eventKey"], headers.get_major_version(entry["schemaVersion"]))
        for entry in manifest["events"]
    }


def _index_payload_schemas(document: Document) -> dict[VersionedEvent, JsonSchema]:
    schemas = {}
    for message in document["components"]["messages"].values():
        resource, name, version = (
            message["headers"]["properties"][header]["const"]
            for header in (headers.RESOURCE_TYPE, headers.EVENT_TYPE, headers.SCHEMA_VERSION)
        )
        event = VersionedEvent(f"{resource}.{name}", headers.get_major_version(version))
        schemas[event] = message["payload"]
    return schemas


def _compare_keys(saved: Mapping[str, _KeyType], current: Mapping[str, _KeyType]) -> Iterator[str]:
    replaced_paths = set()  # The keys inside these are not reported again.
    for path, old in saved.items():
        new = current.get(path)
        if old.parent_path in replaced_paths:
            replaced_paths.add(path)
        elif new is None:
            replaced_paths.add(path)
            yield f"the key {path!r} was removed or renamed"
        elif new.names != old.names:
            replaced_paths.add(path)
            old_type, new_type = (" or ".join(sorted(key.names)) for key in (old, new))
            yield f"the key {path!r} changed its type from {old_type} to {new_type}"
        elif new.is_nullable and not old.is_nullable:
            yield f"the key {path!r} can now be null"
        elif old.is_required and not new.is_required:
            yield f"the key {path!r} can now be left out"


def _flatten_schema(document: Document, schema: JsonSchema) -> dict[str, _KeyType]:
    """Describe each value of a payload by its path, such as `lines[].amount`, parents first."""
    keys: dict[str, _KeyType] = {}

    def add_children(variants: list[JsonSchema], path: str, ancestors: list[Any]) -> None:
        if variants in ancestors:  # A recursive type.
            return
        for suffix, (schemas, is_required) in _list_children(variants).items():
            child_path = f"{path}{suffix}".removeprefix(".")
            child_variants = list(_expand_variants(document, schemas))
            names = {name for variant in child_variants for name in _list_type_names(variant)}
            keys[child_path] = _KeyType(
                frozenset(names - {"null"}), "null" in names, is_required, parent_path=path
            )
            add_children(child_variants, child_path, [*ancestors, variants])

    add_children(list(_expand_variants(document, [schema])), "", [])
    return keys


def _expand_variants(document: Document, schemas: Sequence[Any]) -> Iterator[JsonSchema]:
    """Resolve references and unions into the schemas that a value can match."""
    for schema in schemas:
        if "$ref" in schema:
            name = schema["$ref"].rpartition("/")[2]
            yield from _expand_variants(document, [document["components"]["schemas"][name]])
        elif members := schema.get("anyOf") or schema.get("oneOf"):
            yield from _expand_variants(document, members)
        else:
            yield schema


def _list_children(variants: list[JsonSchema]) -> dict[str, tuple[list[JsonSchema], bool]]:
    """Return the schemas of each nested value by path suffix, and whether it is always present."""
    children: dict[str, tuple[list[JsonSchema], bool]] = {}
    objects = [variant for variant in variants if "properties" in variant]
    for variant in variants:
        for name, schema in variant.get("properties", {}).items():
            is_required = all(name in other.get("required", ()) for other in objects)
            children.setdefault(f".{name}", ([], is_required))[0].append(schema)
        elements = {"[]": variant.get("items"), ".*": variant.get("additionalProperties")}
        elements |= {
            f"[{index}]": item for index, item in enumerate(variant.get("prefixItems", ()))
        }
        for suffix, schema in elements.items():
            if isinstance(schema, dict):
                children.setdefault(suffix, ([], True))[0].append(schema)
    return children


def _list_type_names(schema: JsonSchema) -> list[str]:
    if "type" in schema:
        names = [schema["type"]] if isinstance(schema["type"], str) else schema["type"]
    elif "enum" in schema:
        names = [_JSON_TYPE_NAMES.get(type(value), "null") for value in schema["enum"]]
    else:
        names = [_ANY_TYPE]
    text_format = next((schema[word] for word in _FORMAT_KEYWORDS if word in schema), None)
    return [
        f"string ({text_format})" if name == "string" and text_format else name for name in names
    ]
