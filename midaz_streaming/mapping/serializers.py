"""How the value of each class of model field becomes JSON, and its JSON Schema."""

import re
from base64 import b64encode
from collections.abc import Callable, Mapping
from datetime import time
from decimal import Decimal
from math import isfinite
from typing import Any, NamedTuple

from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, connections, models
from django.db.models import Field
from django.utils.duration import duration_iso_string

from midaz_streaming.contract import payload
from midaz_streaming.contract.payload import JsonSchema, ValueType, make_nullable
from midaz_streaming.contract.serialization import convert_to_json, serialize_decimal, unwrap_enum
from midaz_streaming.exceptions import StreamingError
from midaz_streaming.mapping.declarations import notify_declared

type AnyField = Field[Any, Any]

_NON_FINITE_PATTERN = "NaN|-?Infinity"


class MissingSerializerError(StreamingError):
    """A custom field has no registered serializer, and what it stores is not a known type."""


class FieldSerializer(NamedTuple):
    value_type: ValueType
    #: A Django field that reads the stored value, if the field's own class would convert it.
    stored_field: AnyField | None = None
    is_registered: bool = False

    @property
    def is_custom(self) -> bool:
        return self.is_registered or self.stored_field is not None


def _serialize_float(value: float) -> float | str:
    return value if isfinite(value) else str(Decimal(value))


def _serialize_decimal(value: Decimal | float) -> str:
    number = value if isinstance(value, Decimal) else Decimal(str(value))
    return serialize_decimal(number) if number.is_finite() else str(number)


def _serialize_time_of_day(value: time) -> str:
    return value.isoformat().rstrip("0") if value.microsecond else value.isoformat()


def _build_string_schema(**keywords: str) -> JsonSchema:
    return {"type": "string", **keywords}


# By the name of one of Django's own field classes. Its subclasses inherit the entry.
_VALUE_TYPES = {
    "CharField": payload.TEXT,
    "TextField": payload.TEXT,
    "FileField": payload.TEXT,
    "FilePathField": payload.TEXT,
    "IPAddressField": payload.TEXT,
    "GenericIPAddressField": payload.TEXT,
    "SearchVectorField": payload.TEXT,
    "UUIDField": ValueType(str, _build_string_schema(format="uuid")),
    "BooleanField": payload.BOOLEAN,
    "IntegerField": payload.INTEGER,
    "FloatField": ValueType(
        _serialize_float, {"type": ["number", "string"], "pattern": f"^({_NON_FINITE_PATTERN})$"}
    ),
    "DecimalField": ValueType(
        _serialize_decimal,
        _build_string_schema(pattern=f"^({payload.DECIMAL_PATTERN}|{_NON_FINITE_PATTERN})$"),
    ),
    "DateTimeField": payload.DATE_TIME,
    "DateField": ValueType(str, _build_string_schema(format="date")),
    # JSON Schema's format "time" needs an offset, and its "duration" has no sign or fraction.
    "TimeField": ValueType(
        _serialize_time_of_day, _build_string_schema(pattern=r"^\d\d:\d\d:\d\d(\.\d+)?$")
    ),
    "DurationField": ValueType(
        duration_iso_string, _build_string_schema(pattern=r"^-?P\d+DT\d\dH\d\dM\d\d(\.\d+)?S$")
    ),
    "BinaryField": ValueType(
        lambda value: b64encode(value).decode(), _build_string_schema(contentEncoding="base64")
    ),
    "JSONField": payload.JSON,
    "HStoreField": ValueType(
        dict, {"type": "object", "additionalProperties": {"type": ["string", "null"]}}
    ),
}
# These compose the serializer of their `base_field`. Importing them would need psycopg.
_ARRAY, _RANGE = "ArrayField", "RangeField"
# For a custom field that inherits from none of the above: by the first word of its `db_type()`.
_STORAGE_TYPES_BY_SQL_TYPE = {
    **dict.fromkeys(["char", "character", "varchar", "text", "longtext", "citext"], "TextField"),
    **dict.fromkeys(["smallint", "int", "integer", "bigint"], "IntegerField"),
    **dict.fromkeys(["bool", "boolean"], "BooleanField"),
    **dict.fromkeys(["real", "float", "double"], "FloatField"),
    **dict.fromkeys(["json", "jsonb"], "JSONField"),
}

registered_serializers: dict[type, ValueType] = {}


def register_serializer(
    field_class: type[AnyField], serialize: Callable[[Any], Any], schema: Mapping[str, Any]
) -> None:
    """Define how the values of a field class, and of its subclasses, appear in payloads.

    Args:
        field_class: A subclass of `django.db.models.Field`.
        serialize: Takes the field's Python value, which is never `None`, and returns a JSON
            value. As in `publish()`, that may hold decimals, times, UUIDs and enums.
        schema: The JSON Schema of what `serialize` returns, such as `{"type": "string"}`.

    Raises:
        ImproperlyConfigured: If an argument has the wrong type.
    """
    if not (isinstance(field_class, type) and issubclass(field_class, Field)):
        raise ImproperlyConfigured(
            f"register_serializer() takes a model field's class, not {field_class!r}."
        )
    if not callable(serialize) or not isinstance(schema, Mapping):
        raise ImproperlyConfigured(
            f"register_serializer({field_class.__name__}) takes a function as serialize, and a "
            'JSON Schema such as {"type": "string"} as schema.'
        )
    registered_serializers[field_class] = ValueType(
        lambda value: convert_to_json(serialize(value)), dict(schema)
    )
    notify_declared()


def get_serializer(field: AnyField) -> FieldSerializer:
    """Return the serializer of the nearest class of `field` that has one."""
    for field_class in type(field).__mro__:
        if field_class in registered_serializers:
            return FieldSerializer(registered_serializers[field_class], is_registered=True)
        if _is_storage_class(field_class):
            break
    storage_type = get_storage_type(field)
    if storage_type is None:
        raise MissingSerializerError(
            f"{type(field).__name__} does not store a JSON type. Call register_serializer() for "
            "it, or convert it with Cast()"
        )
    if storage_type == _ARRAY:
        return _compose_array_serializer(field)
    if storage_type == _RANGE:
        value_type = _compose_range_type(field)
    else:
        value_type = _VALUE_TYPES[storage_type]
    if not _has_custom_conversion(field, storage_type):
        return FieldSerializer(value_type)
    # django.contrib.postgres' types are converted by the driver alone.
    return FieldSerializer(value_type, getattr(models, storage_type, Field)())


def get_storage_type(field: AnyField) -> str | None:
    """Return the name of the Django field class that stores what `field` stores."""
    declared_class = getattr(models, field.get_internal_type(), object)
    if field.get_internal_type() == type(field).__name__:  # The default, which declares nothing.
        declared_class = object
    for field_class in (*declared_class.__mro__, *type(field).__mro__):
        if _is_storage_class(field_class):
            return field_class.__name__
    sql_type = re.match(r"(\w+)[^\[]*$", field.db_type(connections[DEFAULT_DB_ALIAS]) or "")
    return _STORAGE_TYPES_BY_SQL_TYPE.get(sql_type[1].lower()) if sql_type else None


def add_choices(schema: JsonSchema, field: AnyField, serializer: FieldSerializer) -> JsonSchema:
    """Return `schema` with the field's choices as an enum, if they limit the published value.

    Callable choices can vary, and a custom field or an array may store several of its choices.
    """
    is_scalar = schema.get("type") in ("string", "integer", "boolean")
    has_static_choices = isinstance(field.choices, list) and field.choices
    if serializer.is_custom or not (is_scalar and has_static_choices):
        return schema
    values = [unwrap_enum(value) for value, _ in field.flatchoices if value not in (None, "")]
    choices = [serializer.value_type.serialize(field.get_prep_value(value)) for value in values]
    allows_blank = field.blank or "" in dict(field.flatchoices) or field.default == ""
    if allows_blank and serializer.value_type is payload.TEXT:
        choices.append("")
    return schema | {"enum": list(dict.fromkeys(choices))}


def _is_django_class(field_class: type) -> bool:
    return field_class.__module__.startswith("django.")


def _is_storage_class(field_class: type) -> bool:
    name = field_class.__name__
    return _is_django_class(field_class) and (name in _VALUE_TYPES or name in (_ARRAY, _RANGE))


def _has_custom_conversion(field: AnyField, storage_type: str) -> bool:
    """Return whether the ORM reads `field` differently from Django's class of its storage type."""
    classes = type(field).__mro__
    if not any(_is_django_class(cls) and cls.__name__ == storage_type for cls in classes):
        return True
    return any(
        not _is_django_class(cls) and vars(cls).keys() & {"from_db_value", "get_db_converters"}
        for cls in classes
    )


def _compose_array_serializer(field: Any) -> FieldSerializer:
    element = get_serializer(field.base_field)
    serialize_element = element.value_type.serialize
    element_schema = add_choices(element.value_type.schema, field.base_field, element)
    if field.base_field.null:
        element_schema = make_nullable(element_schema)
    value_type = ValueType(
        lambda values: [None if value is None else serialize_element(value) for value in values],
        {"type": "array", "items": element_schema},
    )
    if element.stored_field is None and not _has_custom_conversion(field, _ARRAY):
        return FieldSerializer(value_type)
    array_class: Any = next(filter(_is_storage_class, type(field).__mro__))
    return FieldSerializer(value_type, array_class(element.stored_field or field.base_field))


def _compose_range_type(field: Any) -> ValueType:
    bound_type = get_serializer(field.base_field).value_type

    def serialize_range(value: Any) -> dict[str, Any]:
        opening = "[" if value.lower_inc else "("
        closing = "]" if value.upper_inc else ")"
        return {
            "lower": None if value.lower is None else bound_type.serialize(value.lower),
            "upper": None if value.upper is None else bound_type.serialize(value.upper),
            "bounds": "empty" if value.isempty else opening + closing,
        }

    properties = {
        "lower": make_nullable(bound_type.schema),
        "upper": make_nullable(bound_type.schema),
        "bounds": {"type": "string", "enum": ["[)", "[]", "()", "(]", "empty"]},
    }
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return ValueType(serialize_range, schema)
