"""Payload layouts: the keys in wire order, and each key's type, default and JSON Schema."""

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from enum import Enum, auto
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, NamedTuple, get_args, get_origin

import msgspec

from midaz_streaming.contract.serialization import (
    InvalidEvent,
    serialize_decimal,
    serialize_time,
    serialize_whole_seconds,
)

type JsonSchema = dict[str, Any]
type Payload = dict[str, Any]

#: The default of a key that is left out of the payload when it has no value.
OMIT = sentinel("OMIT")
#: The name of the only item key of a list of scalars.
SCALAR_ITEM = ""
DECIMAL_PATTERN = r"-?(0|[1-9][0-9]*)(\.[0-9]*[1-9])?"


class ValueType(NamedTuple):
    """Converts a value that is not `None` to JSON, and describes the result."""

    serialize: Callable[[Any], Any]
    schema: JsonSchema


def return_unchanged(value: Any) -> Any:
    return value


def serialize_text(value: Any) -> str:
    """Like `str()`, but an object or a list becomes JSON text and not a Python repr."""
    if isinstance(value, (dict, list)):
        return msgspec.json.encode(value).decode()
    return str(value)


def _serialize_text_list(value: Any) -> list[str] | None:
    if isinstance(value, dict):
        raise InvalidEvent("a list of text is expected, not a JSON object")
    items = value if isinstance(value, (list, tuple)) else [value]
    return [serialize_text(item) for item in items if item not in (None, "")] or None


def _serialize_object(value: Any) -> Payload | None:
    if isinstance(value, dict):
        return value
    if value:
        raise InvalidEvent(f"metadata must be a JSON object, not a {type(value).__name__}")
    return None


_STRING = {"type": "string"}
_DATE_TIME = {"type": "string", "format": "date-time"}

TEXT = ValueType(str, _STRING)
UPPERCASE_TEXT = ValueType(lambda value: str(value).upper(), _STRING)
LOWERCASE_TEXT = ValueType(lambda value: str(value).lower(), _STRING)
TEXT_LIST = ValueType(_serialize_text_list, {"type": "array", "items": _STRING})
BOOLEAN = ValueType(bool, {"type": "boolean"})
INTEGER = ValueType(int, {"type": "integer"})
DECIMAL = ValueType(serialize_decimal, {"type": "string", "pattern": f"^{DECIMAL_PATTERN}$"})
DATE_TIME = ValueType(serialize_time, _DATE_TIME)
WHOLE_SECONDS = ValueType(serialize_whole_seconds, _DATE_TIME)
OBJECT = ValueType(_serialize_object, {"type": "object"})
NON_EMPTY_OBJECT = ValueType(lambda value: _serialize_object(value) or None, {"type": "object"})
JSON = ValueType(return_unchanged, {})
NON_EMPTY_JSON = ValueType(lambda value: None if value in ({}, []) else value, {})


class PayloadKey(NamedTuple):
    value_type: ValueType = TEXT
    #: What is published when there is no value, or `OMIT`.
    default: Any = ""
    #: Whether the schema allows `null`.
    nullable: bool = False
    #: For a list, the keys of its items.
    items: PayloadKeys | None = None
    #: Whether the enclosing object is left out when none of its keys has a value.
    in_optional_object: bool = False
    #: Whether `""` is a value. In Midaz's payloads it is replaced by the default.
    keeps_empty_text: bool = False


#: Keys by path, in wire order. The path of a key inside an object is `<object>.<key>`.
type PayloadKeys = Mapping[str, PayloadKey]


class IfMissing(Enum):
    """What is published for a field without a value, where that is not the field's default."""

    OMIT = auto()
    NULL = auto()
    FALLBACK = auto()  # The mapping supplies a value, such as the time of the write.


_VALUE_TYPES = {
    str: TEXT,
    bool: BOOLEAN,
    int: INTEGER,
    Decimal: DECIMAL,
    datetime: DATE_TIME,
}


@cache
def derive_payload_keys(struct: type[msgspec.Struct]) -> PayloadKeys:
    """Return a struct's keys. A field's `Annotated` may have a `ValueType` and an `IfMissing`."""
    keys = {}
    for field in msgspec.structs.fields(struct):
        python_type, markers = _split_annotation(get_annotation(struct, field.name))
        if isinstance(python_type, type) and issubclass(python_type, msgspec.Struct):
            for name, key in derive_payload_keys(python_type).items():
                key = key._replace(in_optional_object=IfMissing.OMIT in markers)
                keys[f"{field.encode_name}.{name}"] = key
        else:
            keys[field.encode_name] = _derive_key(python_type, markers, field.default)
    return keys


def get_annotation(struct: type[msgspec.Struct], name: str) -> Any:
    """Return a field's annotation with its `Annotated` metadata, also for an inherited field."""
    return next(
        base.__annotations__[name] for base in struct.__mro__ if name in base.__annotations__
    )


def _split_annotation(annotation: Any) -> tuple[Any, list[Any]]:
    """Return the type without `| None`, and the metadata of its `Annotated`."""
    markers: list[Any] = []
    if get_origin(annotation) is Annotated:
        annotation, *markers = get_args(annotation)
    if isinstance(annotation, UnionType):
        [annotation] = [member for member in get_args(annotation) if member is not NoneType]
    return annotation, markers


def _derive_key(python_type: Any, markers: list[Any], default: Any) -> PayloadKey:
    items = None
    if explicit_types := [marker for marker in markers if isinstance(marker, ValueType)]:
        [value_type] = explicit_types
    elif get_origin(python_type) is tuple:
        value_type = JSON
        items = derive_payload_keys(get_args(python_type)[0])
    else:
        value_type = _VALUE_TYPES[python_type]

    if IfMissing.OMIT in markers:
        default = OMIT
    elif IfMissing.NULL in markers:
        default = None
    elif IfMissing.FALLBACK in markers or default is msgspec.NODEFAULT:
        default = ""
    elif default is not None:
        default = value_type.serialize(default)
    return PayloadKey(value_type, default, nullable=default is None, items=items)


class _ObjectLayout(msgspec.Struct):
    """One JSON object of a payload: its defaults, and the keys that a row fills."""

    is_optional: bool = False
    template: Payload = {}
    # Tuples of (name, column index, serialize, the value that counts as missing, is omitted).
    # They are unpacked for each key of each row, which is faster than attribute access.
    cells: list[tuple[str, int, Callable[[Any], Any], str | None, bool]] = []


class PayloadSerializer:
    """Builds a payload from a row. `column_indexes` has the position of each mapped path."""

    def __init__(self, keys: PayloadKeys, column_indexes: Mapping[str, int]) -> None:
        root = _ObjectLayout()
        layouts = {"": root}
        for path, key in keys.items():
            parent, _, name = path.rpartition(".")
            if parent not in layouts:
                layouts[parent] = _ObjectLayout(key.in_optional_object)
                root.template[parent] = None  # Reserves the object's position in the wire order.
            layout = layouts[parent]
            is_omitted = key.default is OMIT
            if path in column_indexes:
                missing = None if key.keeps_empty_text else ""
                serialize = key.value_type.serialize
                layout.cells.append((name, column_indexes[path], serialize, missing, is_omitted))
            if path in column_indexes or not is_omitted:
                layout.template[name] = key.default
        self._layouts = [
            (parent, layout.template, layout.cells, layout.is_optional)
            for parent, layout in layouts.items()
        ]

    def serialize_row(self, row: Sequence[Any]) -> Payload:
        payload: Payload = {}
        for parent, template, cells, omits_object in self._layouts:
            values = template.copy()
            for name, index, serialize, missing, is_omitted in cells:
                value = row[index]
                # `str`, `int` and `bool` need not be called for a value of that exact type.
                if value is not None and type(value) is not serialize:
                    value = serialize(value)
                if value is not None and value != missing:
                    values[name] = value
                    omits_object = False
                elif is_omitted:
                    del values[name]
            if not parent:
                payload = values
            elif omits_object:
                del payload[parent]
            else:
                payload[parent] = values
        return payload


def build_object_schema(keys: PayloadKeys) -> JsonSchema:
    """Return the JSON Schema of a payload with these keys."""
    root: JsonSchema = {"type": "object", "properties": {}, "required": []}
    for path, key in keys.items():
        parent, _, name = path.rpartition(".")
        if parent and parent not in root["properties"]:
            root["properties"][parent] = build_object_schema({})
            if not key.in_optional_object:
                root["required"].append(parent)
        owner = root["properties"][parent] if parent else root
        owner["properties"][name] = build_key_schema(key)
        if key.default is not OMIT:
            owner["required"].append(name)
    return root


def build_key_schema(key: PayloadKey) -> JsonSchema:
    if key.items is None:
        schema = key.value_type.schema
    elif SCALAR_ITEM in key.items:
        schema = {"type": "array", "items": build_key_schema(key.items[SCALAR_ITEM])}
    else:
        schema = {"type": "array", "items": build_object_schema(key.items)}
    return make_nullable(schema) if key.nullable else schema


def make_nullable(schema: JsonSchema) -> JsonSchema:
    """Return a schema that accepts what `schema` does, and `null`."""
    if not schema:
        return schema
    if "type" not in schema or schema.keys() & {"const", "anyOf", "oneOf", "allOf"}:
        return {"anyOf": [schema, {"type": "null"}]}
    types = [schema["type"]] if isinstance(schema["type"], str) else schema["type"]
    nullable = schema | {"type": list(dict.fromkeys([*types, "null"]))}
    if "enum" in schema:
        nullable["enum"] = [*schema["enum"], None]
    return nullable
