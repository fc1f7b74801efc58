"""Every field class is serialized exactly, and as its JSON Schema says."""

import inspect
import json
from base64 import b64decode
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from math import inf, nan
from typing import Any, NamedTuple
from uuid import UUID

import jsonschema
import pytest
from django.contrib.postgres import fields as postgres
from django.contrib.postgres.search import SearchVectorField
from django.contrib.postgres.signals import get_hstore_oids, register_type_handlers
from django.core.exceptions import ImproperlyConfigured
from django.db import connection, models, transaction
from django.db.backends.postgresql.psycopg_any import DateRange, DateTimeTZRange, NumericRange
from django.db.models import F, Value
from django.utils.dateparse import parse_duration
from hypothesis import given, settings
from hypothesis import strategies as st

from midaz_streaming import register_serializer
from midaz_streaming.checks import check_settings
from midaz_streaming.mapping.serializers import get_serializer
from tests.integration.mapping.conftest import get_payload_schema
from tests.writes import execute_sql, list_park_reasons, on_each_vendor


class FieldCase(NamedTuple):
    field: models.Field
    values: st.SearchStrategy
    parse: Any = lambda value: value


def build_array_case(element):
    def parse_array(values):
        return [None if value is None else element.parse(value) for value in values]

    field = element.field.clone()
    field.null = True
    values = st.lists(st.none() | element.values, max_size=3)
    return FieldCase(postgres.ArrayField(field), values, parse_array)


def build_range_case(field, range_class, bound):
    def parse_range(value):
        if value["bounds"] == "empty":
            return range_class(empty=True)
        lower, upper = (
            None if value[name] is None else bound.parse(value[name]) for name in ("lower", "upper")
        )
        return range_class(lower, upper, value["bounds"])

    pairs = st.lists(bound.values, min_size=2, max_size=2).map(sorted)
    pairs |= st.tuples(st.none(), bound.values) | st.tuples(bound.values, st.none())
    bounds = st.sampled_from(["[)", "[]", "()", "(]"])
    values = st.builds(lambda pair, bounds: range_class(*pair, bounds), pairs, bounds)
    return FieldCase(field, values | st.just(range_class(empty=True)), parse_range)


TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=8)
JSON_VALUES = st.recursive(
    st.booleans() | st.integers(-(2**53), 2**53) | TEXT,
    lambda children: st.lists(children, max_size=2) | st.dictionaries(TEXT, children, max_size=2),
    max_leaves=3,
)
INTEGER = FieldCase(models.IntegerField(), st.integers(-(2**31), 2**31 - 3))
DECIMAL = FieldCase(
    models.DecimalField(max_digits=14, decimal_places=10),
    st.decimals(-9999, 9999, places=10),
    Decimal,
)
DATE = FieldCase(
    models.DateField(), st.dates(date(1000, 1, 1), date(9000, 1, 1)), date.fromisoformat
)
DATE_TIME = FieldCase(
    models.DateTimeField(),
    st.datetimes(datetime(1000, 1, 2), datetime(9000, 1, 1), timezones=st.just(UTC)),
    datetime.fromisoformat,
)
SCALAR_CASES = {
    "char": FieldCase(models.CharField(max_length=8), TEXT),
    "text": FieldCase(models.TextField(), TEXT),
    "email": FieldCase(models.EmailField(), st.just("ana@example.com")),
    "file": FieldCase(models.FileField(), st.just("2027/receipt.pdf")),
    "path": FieldCase(models.FilePathField(path="/"), st.just("/srv/receipt.pdf")),
    "address": FieldCase(models.GenericIPAddressField(), st.ip_addresses().map(str)),
    "choice": FieldCase(
        models.CharField(max_length=1, blank=True, choices={"a": "A", "Group": {"b": "B"}}),
        st.sampled_from(["a", "b", ""]),
    ),
    "uuid": FieldCase(models.UUIDField(), st.uuids(version=4), UUID),
    "boolean": FieldCase(models.BooleanField(), st.booleans()),
    "integer": INTEGER,
    "big": FieldCase(models.BigIntegerField(), st.integers(-(2**63), 2**63 - 1)),
    "small": FieldCase(models.PositiveSmallIntegerField(), st.integers(0, 2**15 - 1)),
    "float": FieldCase(models.FloatField(), st.floats(allow_nan=False, allow_infinity=False)),
    "decimal": DECIMAL,
    "date": DATE,
    "date_time": DATE_TIME,
    "time": FieldCase(models.TimeField(), st.times(), time.fromisoformat),
    "duration": FieldCase(
        models.DurationField(), st.timedeltas(timedelta(-9999), timedelta(9999)), parse_duration
    ),
    "binary": FieldCase(models.BinaryField(), st.binary(max_size=8), b64decode),
    "json": FieldCase(models.JSONField(), JSON_VALUES),
}
RANGE_CASES = {
    "integer_range": build_range_case(postgres.IntegerRangeField(), NumericRange, INTEGER),
    "big_range": build_range_case(postgres.BigIntegerRangeField(), NumericRange, INTEGER),
    "decimal_range": build_range_case(postgres.DecimalRangeField(), NumericRange, DECIMAL),
    "date_range": build_range_case(postgres.DateRangeField(), DateRange, DATE),
    "time_range": build_range_case(postgres.DateTimeRangeField(), DateTimeTZRange, DATE_TIME),
}
POSTGRESQL_CASES = {
    **RANGE_CASES,
    **{
        f"{name}_array": build_array_case(SCALAR_CASES[name])
        for name in ("choice", "uuid", "float", "decimal", "date_time", "time", "duration", "json")
    },
    "range_array": build_array_case(RANGE_CASES["date_range"]),
    "hstore": FieldCase(
        postgres.HStoreField(), st.dictionaries(TEXT, st.none() | TEXT, max_size=2)
    ),
    "vector": FieldCase(SearchVectorField(), st.just("'ledger':1")),
}


@dataclass(frozen=True)
class Phone:
    international: str

    def __str__(self):
        return self.international[3:]


class PhoneField(models.CharField):
    """Like django-phonenumber-field's, its values print without their country code."""

    def from_db_value(self, value, expression, connection):
        return value and Phone(value)


class SettingsField(models.JSONField):
    """Like django-pydantic-field's, its values are objects that are not JSON."""

    def from_db_value(self, value, expression, connection):
        return object()


class CentsField(models.BigIntegerField):
    def from_db_value(self, value, expression, connection):
        return Decimal(value) / 100


class CodeField(models.Field):
    def db_type(self, connection):
        return "varchar(8)"


class IntegerPointField(models.Field):
    """A part of its name is that of another type."""

    def db_type(self, connection):
        return "point"

    def from_db_value(self, value, expression, connection):
        return value and tuple(map(Decimal, value.strip("()").split(",")))


def build_identity_fields(model):
    return {field.name: field.name for field in model._meta.concrete_fields}


@on_each_vendor
def test_generated_values_match_schema_and_parse_to_stored_values(sent, create_model, track):
    cases = dict(SCALAR_CASES)
    if connection.vendor == "postgresql":
        cases |= POSTGRESQL_CASES
        execute_sql("CREATE EXTENSION IF NOT EXISTS hstore")
        get_hstore_oids.cache_clear()
        register_type_handlers(connection)
    fields = {name: case.field.clone() for name, case in cases.items()}
    for field in fields.values():
        field.null = True
    model = create_model("Sample", **fields)
    track(model, "sample", fields=build_identity_fields(model))
    validator = jsonschema.Draft202012Validator(
        get_payload_schema("sample.created"), format_checker=jsonschema.FormatChecker()
    )
    rows = [model()]

    @settings(max_examples=60)
    @given(st.fixed_dictionaries({name: case.values for name, case in cases.items()}))
    def generate_row(values):
        rows.append(model(**values))

    generate_row()
    with transaction.atomic():
        for row in rows:
            row.save()
    stored_rows = list(model.objects.order_by("pk").values())
    assert len(sent.events) == len(stored_rows) > 50
    for event, stored in zip(sent.events, stored_rows, strict=True):
        validator.validate(event.data)
        parsed = {
            name: None if event.data[name] is None else case.parse(event.data[name])
            for name, case in cases.items()
        }
        if stored["binary"] is not None:
            stored["binary"] = bytes(stored["binary"])
        assert parsed | {"id": int(event.data["id"])} == stored


def test_every_django_field_class_has_a_serializer():
    # These have no column of their own type, or are abstract.
    indirect = (models.ForeignObject, models.ManyToManyField, models.GeneratedField)
    excluded = (models.Field, models.CompositePrimaryKey, postgres.RangeField, postgres.ArrayField)
    field_classes = [
        member
        for module in (models, postgres)
        for _, member in inspect.getmembers(module, inspect.isclass)
        if issubclass(member, models.Field)
        and not issubclass(member, indirect)
        and member not in excluded
    ]
    assert len(field_classes) > 30
    for field_class in field_classes:
        schema = get_serializer(field_class()).value_type.schema
        jsonschema.Draft202012Validator.check_schema(schema)
        assert schema or issubclass(field_class, models.JSONField)


def test_values_have_their_documented_forms(sent, create_model, track):
    half_second = datetime(2027, 3, 1, 9, 0, 0, 500_000, UTC)
    model = create_model(
        "Sample",
        binary=models.BinaryField(default=b"\x96\x00"),
        duration=models.DurationField(default=timedelta(hours=-3)),
        clock=models.TimeField(default=half_second.time()),
        decimals=postgres.ArrayField(DECIMAL.field.clone()),
        times=postgres.ArrayField(models.DateTimeField()),
        matrix=postgres.ArrayField(postgres.ArrayField(models.IntegerField())),
        period=postgres.DateRangeField(),
        doubled=models.GeneratedField(
            expression=F("id") * 0 + 2, output_field=DECIMAL.field.clone(), db_persist=True
        ),
    )
    track(model, "sample", fields=build_identity_fields(model) | {"id": None})
    model.objects.create(
        decimals=[Decimal("150.5"), 0],
        times=[half_second],
        matrix=[[1], [2]],
        period=(date(2027, 3, 1), None),
    )
    assert sent.events[0].data == {
        "binary": "lgA=",
        "duration": "-P0DT03H00M00S",
        "clock": "09:00:00.5",
        "decimals": ["150.5", "0"],
        "times": ["2027-03-01T09:00:00.5Z"],
        "matrix": [[1], [2]],
        "period": {"lower": "2027-03-01", "upper": None, "bounds": "[)"},
        "doubled": "2",
    }


def test_non_finite_numbers_are_published_as_text(sent, create_model, track):
    model = create_model(
        "Sample",
        rate=models.FloatField(null=True),
        rates=postgres.ArrayField(models.FloatField()),
        amount=models.DecimalField(max_digits=5, decimal_places=2, default=1),
    )
    track(model, "sample", fields=build_identity_fields(model))
    row = model.objects.create(rates=[nan, -inf, 0.5])
    for rate in (inf, nan):
        execute_sql("UPDATE temporary_sample SET amount = 'NaN'")
        model.objects.update(rate=rate)
    row.delete()
    *changes, deleted = sent.events
    assert [(event.data["rate"], event.data["amount"]) for event in changes] == [
        (None, "1"),
        ("Infinity", "NaN"),
        ("NaN", "NaN"),
    ]
    assert (changes[0].data["rates"], deleted.key) == (["NaN", "-Infinity", 0.5], "sample.deleted")
    jsonschema.validate(changes[1].data, get_payload_schema("sample.updated"))


@on_each_vendor
def test_custom_fields_publish_their_stored_values(sent, create_model, track):
    model = create_model(
        "Sample",
        phone=PhoneField(max_length=20),
        settings=SettingsField(),
        cents=CentsField(),
        code=CodeField(),
    )
    track(model, "sample", fields=build_identity_fields(model) | {"limit": "settings__limit"})
    as_transaction = dict.fromkeys(["parentTransactionId", "operations"]) | {
        "status": Value("APPROVED"),
        "amount": "cents",
        "assetCode": "code",
        "description": "phone",
        "route": "settings",
        "metadata": "settings",
    }
    track(model, "transaction", fields=as_transaction)
    row = model.objects.create(phone="+558112345", settings={"limit": 5}, cents=1050, code="BRL")
    model.objects.update(phone="+448112345")  # Only the country code changes.
    events = {event.key: event.data for event in sent.events}
    assert events["sample.created"] == {
        "id": str(row.pk),
        "phone": "+558112345",
        "settings": {"limit": 5},
        "cents": 1050,
        "code": "BRL",
        "limit": 5,
    }
    assert events["sample.updated"]["phone"] == "+448112345"
    posted = events["transaction.posted"]
    assert json.loads(posted["route"]) == {"limit": 5}
    assert [posted[name] for name in ("amount", "assetCode", "description", "metadata")] == [
        "10.5",
        "BRL",
        "+558112345",
        {"limit": 5},
    ]


def test_field_without_json_type_fails_check_until_registered(sent, create_model, track):
    model = create_model(
        "Sample",
        location=IntegerPointField(),
        phones=postgres.ArrayField(PhoneField(max_length=20)),
    )
    track(model, "sample", fields=build_identity_fields(model))
    [error] = check_settings()
    assert error.id == "midaz_streaming.E005"
    assert "['location']" in error.msg
    assert "IntegerPointField does not store a JSON type. Call register_serializer()" in error.msg
    point_schema = {"type": "array", "items": {"type": "string"}}
    register_serializer(IntegerPointField, list, point_schema)
    model.objects.create(location="(1.5,2)", phones=["+558112345"])
    register_serializer(PhoneField, lambda phone: {"national": str(phone)}, {"type": "object"})
    model.objects.update(location="(1.5,3)")
    assert [(event.data["location"], event.data["phones"]) for event in sent.events] == [
        (["1.5", "2"], ["+558112345"]),
        (["1.5", "3"], [{"national": "8112345"}]),
    ]
    assert get_payload_schema("sample.created")["properties"]["location"] == point_schema


def test_failing_serializer_parks_only_its_row(sent, create_model, track):
    model = create_model("Sample", code=CodeField())
    register_serializer(CodeField, json.loads, {"type": "integer"})
    track(model, "sample", fields={"code": "code"}, facts={"updated": None})
    with transaction.atomic():
        model.objects.bulk_create([model(code="invalid"), model(code="7")])
    assert ([event.data["code"] for event in sent.events], list_park_reasons()) == (
        [7],
        ["payload"],
    )


@pytest.mark.parametrize(
    "arguments", [(CodeField(), str, {}), (CodeField, "str", {}), (CodeField, str, "string")]
)
def test_register_serializer_rejects_wrong_argument_types(arguments):
    with pytest.raises(ImproperlyConfigured, match=r"register_serializer\(.*\) takes"):
        register_serializer(*arguments)
