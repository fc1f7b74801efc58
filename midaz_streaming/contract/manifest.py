"""The catalog as documents: Midaz's manifest, and AsyncAPI 3 with the payloads' schemas."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from midaz_streaming.contract import headers
from midaz_streaming.contract.catalog import EventType, catalog, registered_midaz_keys
from midaz_streaming.contract.lifecycle import STATUS_AFTER
from midaz_streaming.contract.payload import (
    DATE_TIME,
    TEXT,
    JsonSchema,
    build_object_schema,
    derive_payload_keys,
)
lazy from midaz_streaming.contract import midaz

type Document = dict[str, Any]

_SCHEMAS_PATH = "#/components/schemas/"
# Keeps the names of the project's payload types apart from "Transaction".
_CUSTOM_SCHEMA_PREFIX = "custom."


def build_manifest(source: str, route_path: str, *, outbox: bool) -> Document:
    return {
        "version": "1.0.0",
        "publisher": {
            "serviceName": source,
            "source": source,
            "routePath": route_path,
            "outboxSupported": outbox,
        },
        "topic": headers.get_topic_name(source),
        "dlqTopic": headers.get_dead_letter_topic_name(source),
        "events": [_build_manifest_entry(catalog[key], outbox) for key in sorted(catalog)],
    }


def _build_manifest_entry(event_type: EventType, outbox: bool) -> Document:
    optional = {"dataSchema": event_type.data_schema, "description": event_type.description}
    return {
        "key": event_type.key,
        "resourceType": event_type.resource_type,
        "eventType": event_type.event_type,
        "eventKey": event_type.event_key,
        "schemaVersion": event_type.schema_version,
        "dataContentType": headers.JSON,
        **{name: value for name, value in optional.items() if value},
        "systemEvent": False,
        "class": "fact",
        "defaultPolicy": {
            "enabled": True,
            "direct": "direct",
            "outbox": "always" if outbox else "never",
            "dlq": "never",
        },
    }


def build_asyncapi_document(
    source: str, tracked_schemas: Mapping[str, Sequence[JsonSchema]]
) -> Document:
    """`tracked_schemas` has, by catalog key, the payload schema of each model that publishes it."""
    payload_schemas, components = _build_custom_schemas()
    components["Transaction"] = build_object_schema(derive_payload_keys(midaz.Transaction))
    for key in registered_midaz_keys - payload_schemas.keys():
        payload_schemas[key] = build_object_schema(midaz.get_payload_keys(key))
    for key, schemas in tracked_schemas.items():
        payload_schemas[key] = schemas[0] if len(schemas) == 1 else {"anyOf": list(schemas)}
    for key in STATUS_AFTER:
        payload_schemas[key] = {"$ref": f"{_SCHEMAS_PATH}Transaction"}
    messages = {
        key: _build_message(source, catalog[key], payload_schemas.get(key, {"type": "object"}))
        for key in sorted(catalog)
    }
    return {
        "asyncapi": "3.0.0",
        "info": {"title": source, "version": "1.0.0"},
        "defaultContentType": headers.JSON,
        "channels": {
            "facts": {
                "address": headers.get_topic_name(source),
                "messages": {key: {"$ref": f"#/components/messages/{key}"} for key in messages},
            }
        },
        "operations": {"publish": {"action": "send", "channel": {"$ref": "#/channels/facts"}}},
        "components": {"messages": messages, "schemas": components},
    }


def _build_custom_schemas() -> tuple[dict[str, JsonSchema], dict[str, JsonSchema]]:
    """Return the schema of each `payload_type` by catalog key, and the schemas they refer to."""
    types = {key: entry.payload_type for key, entry in catalog.items() if entry.payload_type}
    references, definitions = msgspec.json.schema_components(
        list(types.values()), ref_template=f"{_SCHEMAS_PATH}{_CUSTOM_SCHEMA_PREFIX}{{name}}"
    )
    components = {_CUSTOM_SCHEMA_PREFIX + name: schema for name, schema in definitions.items()}
    schemas = {
        key: components[reference["$ref"].removeprefix(_SCHEMAS_PATH)]
        for key, reference in zip(types, references, strict=True)
    }
    return schemas, components


def _build_message(source: str, event_type: EventType, payload_schema: JsonSchema) -> Document:
    constants = {
        headers.SPEC_VERSION: "1.0",
        headers.SOURCE: source,
        headers.TYPE: headers.get_type_name(source, event_type.event_key),
        headers.SCHEMA_VERSION: event_type.schema_version,
        headers.RESOURCE_TYPE: event_type.resource_type,
        headers.EVENT_TYPE: event_type.event_type,
        headers.CONTENT_TYPE: headers.JSON,
    }
    required = {name: TEXT.schema | {"const": value} for name, value in constants.items()}
    required |= {
        headers.ID: TEXT.schema,
        headers.TIME: DATE_TIME.schema,
        headers.TENANT: TEXT.schema,
    }
    optional = dict.fromkeys([headers.SUBJECT, headers.SEQUENCE], TEXT.schema)
    return {
        "name": event_type.key,
        "summary": event_type.description or event_type.event_key,
        "headers": {
            "type": "object",
            "properties": required | optional,
            "required": list(required),
        },
        "payload": payload_schema,
    }
