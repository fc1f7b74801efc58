"""Resolves the entries of a mapping to columns: ORM expressions, with what is known of them."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from typing import Any, NamedTuple

from django.core.exceptions import FieldError, ImproperlyConfigured, ValidationError
from django.db.models import (
    BinaryField,
    Case,
    CompositePrimaryKey,
    Expression,
    F,
    JSONField,
    Model,
    OuterRef,
    Q,
    QuerySet,
    Subquery,
    TextField,
    Value,
    When,
)
from django.db.models.functions import Cast, Concat, Now

from midaz_streaming.contract import payload
from midaz_streaming.contract.payload import PayloadKey, PayloadKeys, ValueType, serialize_text
from midaz_streaming.mapping.serializers import (
    AnyField,
    FieldSerializer,
    MissingSerializerError,
    add_choices,
    get_serializer,
    get_storage_type,
)
from midaz_streaming.orm.expressions import analyze_expression

ID, PARENT, TENANT = "id", "parentTransactionId", "tenantId"
STATUS = "status.code"

_SHORT_PATHS = {"status": STATUS, "amount": "amount.value"}
_NUMBER_TYPES = {"IntegerField", "DecimalField", "FloatField", "CharField", "TextField"}
_TIME_TYPES = {"DateField", "DateTimeField"}
_OBJECT_TYPES = {"JSONField", "HStoreField"}
# The storage types that can fill each of Midaz's types, by its function. Any can fill text.
_ACCEPTED_STORAGE_TYPES = {
    payload.DECIMAL.serialize: _NUMBER_TYPES,
    payload.INTEGER.serialize: _NUMBER_TYPES,
    payload.BOOLEAN.serialize: {"BooleanField", "IntegerField"},
    payload.DATE_TIME.serialize: _TIME_TYPES,
    payload.WHOLE_SECONDS.serialize: _TIME_TYPES,
    payload.OBJECT.serialize: _OBJECT_TYPES,
    payload.NON_EMPTY_OBJECT.serialize: _OBJECT_TYPES,
}
# These take the field's Python value, so a custom field that stores cents gives its own amount.
_PYTHON_VALUE_TYPES = (
    payload.DECIMAL,
    payload.INTEGER,
    payload.BOOLEAN,
    payload.DATE_TIME,
    payload.WHOLE_SECONDS,
)
# The ORM's values of these can be compared and pickled, so they are serialized only on demand.
_PLAIN_STORAGE_TYPES = {
    *("CharField", "TextField", "UUIDField", "BooleanField", "IntegerField", "DecimalField"),
    *("DateField", "DateTimeField", "JSONField"),
}


class Column(NamedTuple):
    expression: Any
    #: The field that describes the value.
    field: AnyField
    #: The lookup, such as `currency__code`. It is empty for any other expression.
    lookup: str
    #: The mapping's entry, as the project wrote it.
    source: object
    #: The columns of the model's own row that the value depends on.
    source_fields: frozenset[AnyField]
    has_joins: bool
    is_nullable: bool
    #: Whether the value is a table's column as it is stored, so that its field's choices apply.
    is_stored: bool
    #: Whether the value can change only by a write to the model's own row.
    is_row_local: bool
    #: Whether the database can fail on one row's value, as a `Cast` to a number does on text.
    may_raise: bool
    #: False for a value that is compared with Python values, and so must keep its type.
    is_output_only: bool = True
    #: If set, the value is converted to JSON as it is read.
    serializer: FieldSerializer | None = None


@contextmanager
def report_invalid_option(option: str, model: type[Model]) -> Iterator[None]:
    """Raise what the ORM refuses in this block as `ImproperlyConfigured`, naming `option`."""
    try:
        yield
    except (FieldError, ValueError, TypeError, ValidationError, MissingSerializerError) as error:
        raise ImproperlyConfigured(
            f"{option} does not work on {model._meta.label}: {error}"
        ) from None


def normalize_entries(
    option: str, entries: Mapping[str, Any], paths: Iterable[str], hint: str = ""
) -> dict[str, Any]:
    """Return `entries` under their full paths. A name may differ in case and underscores."""
    known = {_normalize_name(path): path for path in paths}
    known |= {short: full for short, full in _SHORT_PATHS.items() if full in known.values()}
    for name in entries:
        if _normalize_name(name) not in known:
            matches = get_close_matches(_normalize_name(name), known, n=1)
            suggestion = f" Did you mean {known[matches[0]]!r}?" if matches else ""
            raise ImproperlyConfigured(f"{option} has the unknown key {name!r}.{suggestion}{hint}")
    return {known[_normalize_name(name)]: source for name, source in entries.items()}


def select_nested_entries(entries: Mapping[str, Any], parent: str) -> dict[str, Any]:
    """Return the entries named `<parent>.<name>`, by name."""
    prefix = f"{parent}."
    return {
        path.removeprefix(prefix): source
        for path, source in entries.items()
        if path.startswith(prefix)
    }


def resolve_columns(
    option: str, model: type[Model], entries: Mapping[str, Any], keys: PayloadKeys
) -> dict[str, Column]:
    """Resolve Midaz's keys from their entries, or else from a suitable field of the same name."""
    columns = {}
    for path, key in keys.items():
        with report_invalid_option(f"{option}[{path!r}]", model):
            if path not in entries:
                column = _find_default_column(model, path, key.value_type)
            elif entries[path] is not None:
                column = resolve_column(model, entries[path])
                _require_storage_type(column, _ACCEPTED_STORAGE_TYPES.get(key.value_type.serialize))
            else:
                column = None
            if column is None:
                continue
            # A status is matched against Python values, and an id is parsed back to one.
            if path in (ID, PARENT, TENANT, STATUS) or column.field.primary_key:
                column = _select_identifier(column)
            elif key.value_type is payload.TEXT:
                column = _select_text(column)
            elif key.value_type not in _PYTHON_VALUE_TYPES:
                column = add_serializer(column)
            columns[path] = column
    return columns


def resolve_typed_key(
    option: str, model: type[Model], path: str, source: object
) -> tuple[PayloadKey, Column]:
    """Resolve a key of the project's own, whose type is that of its field."""
    with report_invalid_option(option, model):
        column = resolve_column(model, source)
        if path in (ID, TENANT) or column.field.primary_key:
            column, value_type = _select_identifier(column), payload.TEXT
        else:
            serializer = get_serializer(column.field)
            column = add_serializer(column)
            serialize, schema = serializer.value_type
            if column.is_stored:
                schema = add_choices(schema, column.field, serializer)
            if column.serializer is not None:
                serialize = payload.return_unchanged
            value_type = ValueType(serialize, schema)
    return PayloadKey(value_type, None, column.is_nullable, keeps_empty_text=True), column


def add_serializer(column: Column) -> Column:
    """Have the value converted to JSON as it is read, unless the ORM's value is a plain one."""
    serializer = get_serializer(column.field)
    if serializer.is_custom or get_storage_type(column.field) not in _PLAIN_STORAGE_TYPES:
        return column._replace(serializer=serializer)
    return column


def resolve_compared_column(model: type[Model], field: AnyField) -> Column:
    """Select a field of the model's own row, in order to detect that it has changed."""
    column = resolve_column(model, field.attname)
    with suppress(MissingSerializerError):  # An expression of the mapping converts it.
        column = add_serializer(column)
    return column


def list_default_lookups(path: str) -> list[str]:
    """List the field names from which an unmapped key is read, in order of preference."""
    if path == ID:
        return ["pk"]
    snake_case = re.sub("([A-Z])", r"_\1", path).lower().replace(".", "_")
    return [short for short, full in _SHORT_PATHS.items() if full == path] + [snake_case]


def resolve_column(model: type[Model], source: object) -> Column:
    """Resolve a lookup or an expression that has one value for each row of `model`."""
    expression = _build_expression(model, source)
    info = analyze_expression(model, expression)
    if info.is_aggregate:
        # In a subquery, because two aggregates in one query multiply each other's rows.
        same_row = {field.attname: OuterRef(field.attname) for field in model._meta.pk_fields}
        row: Any = QuerySet(model).filter(**same_row).order_by().values(*same_row)
        expression = Subquery(row.annotate(streamed=expression).values("streamed"))
    elif info.follows_to_many:
        raise FieldError(
            "it follows a relation to many rows, so it has many values for one row. Use an "
            "aggregate such as Sum(), or a Subquery"
        )
    if isinstance(info.output_field, CompositePrimaryKey):
        raise FieldError("it is a composite key. Name one of its fields instead")
    lookup = getattr(expression, "name", "") if type(expression) is F else ""
    reads_clock = not lookup and any(isinstance(node, Now) for node in Q(expression).flatten())
    return Column(
        expression,
        info.output_field,
        lookup,
        source,
        info.source_fields,
        has_joins=info.has_joins,
        is_nullable=info.is_nullable,
        is_stored=info.is_column,
        is_row_local=not (info.reads_other_rows or reads_clock),
        may_raise=not (lookup or type(expression) is Value),
    )


def resolve_condition(model: type[Model], condition: Q | None) -> Column:
    """Select whether a row meets `condition`. `None` is never met, and an empty `Q` always."""
    if not condition:
        return resolve_column(model, Value(condition is not None))
    column = resolve_column(model, Case(When(condition, then=True), default=False))
    has_expression = any(isinstance(node, Expression) for node in condition.flatten())
    return column._replace(source=condition, may_raise=has_expression)


def resolve_text_column(model: type[Model], field: AnyField) -> Column:
    """Select a column as the database prints it, without the field's own conversion."""
    return resolve_column(model, Cast(field.attname, TextField()))._replace(may_raise=False)


def list_field_names(fields: Iterable[AnyField]) -> frozenset[str] | None:
    """Return the names by which a write sets `fields`. Any write can set a generated field."""
    fields = list(fields)
    if any(field.generated for field in fields):
        return None
    return frozenset(name for field in fields for name in (field.name, field.attname))


def _build_expression(model: type[Model], source: object) -> Any:
    if isinstance(source, Value) and isinstance(source.value, list | dict):
        return Value(source.value, JSONField())
    if source == "pk" and model._meta.is_composite_pk:
        parts: list[Any] = []
        for field in model._meta.pk_fields:
            parts += [Value(":", TextField()), Cast(field.attname, TextField())]
        return Concat(*parts[1:])
    if isinstance(source, str):
        return F(source.strip())
    if not hasattr(source, "resolve_expression"):
        raise TypeError(
            "give a field's name, an ORM expression or None. Write a constant as Value(...)"
        )
    return source


def _find_default_column(model: type[Model], path: str, value_type: ValueType) -> Column | None:
    accepted_types = _ACCEPTED_STORAGE_TYPES.get(value_type.serialize)
    if value_type is payload.TEXT_LIST:
        # An explicit entry may name one alias, but a text field called `source` may be anything.
        accepted_types = {"JSONField", "ArrayField"}
    for lookup in list_default_lookups(path):
        with suppress(FieldError):
            column = resolve_column(model, lookup)
            _require_storage_type(column, accepted_types)
            return column
    return None


def _require_storage_type(column: Column, accepted_types: set[str] | None) -> None:
    if accepted_types is not None and get_storage_type(column.field) not in accepted_types:
        raise FieldError(
            f"this key can't be read from a field of the type {column.field.get_internal_type()}. "
            "Name another field, or convert this one with Cast()"
        )


def _select_identifier(column: Column) -> Column:
    """Keep the Python value. Only bytes are converted, because their `str()` is a repr."""
    return add_serializer(column) if isinstance(column.field, BinaryField) else column


def _select_text(column: Column) -> Column:
    column = add_serializer(column)
    if column.serializer is None and get_storage_type(column.field) != "JSONField":
        return column
    serializer = get_serializer(column.field)
    serialize = serializer.value_type.serialize
    text_type = ValueType(lambda value: serialize_text(serialize(value)), payload.TEXT.schema)
    return column._replace(serializer=serializer._replace(value_type=text_type))


def _normalize_name(name: object) -> str:
    return str(name).strip().lower().replace("_", "")
