import json
from base64 import b64decode
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from cloudevents.core.formats.json import JSONFormat
from cloudevents.core.v1.event import CloudEvent
from hypothesis import given, settings
from hypothesis import strategies as st

from midaz_streaming import InvalidEvent
from midaz_streaming.contract.decode import decode_record
from tests.unit.contract.samples import PAYLOAD
from tests.wire import build_midaz_record


def decode(record, timestamp_ms=None):
    return decode_record(record["headers"], record["value"], record["topic"], b"key", timestamp_ms)


def build_structured_record(record, **changes):
    """Convert a binary-mode record to structured mode."""
    attributes = {name.removeprefix("ce-"): value.decode() for name, value in record["headers"]}
    document = attributes | {"data": json.loads(record["value"])} | changes
    content_type = ("content-type", b"application/cloudevents+json; charset=UTF-8")
    return record | {"headers": [content_type], "value": json.dumps(document).encode()}


def test_midaz_record_decodes_to_typed_event():
    event = decode(
        build_midaz_record(
            "ledger", "transaction.posted", "e1", PAYLOAD | {"newer": 1}, tenantid="t1"
        )
    )
    assert (event.source, event.id, event.key, event.tenant_id) == (
        "ledger",
        "e1",
        "transaction.posted",
        "t1",
    )
    assert event.time == datetime(2026, 10, 5, 14, 3, 7, 123456, UTC)
    [operation] = event.transaction.operations
    assert (event.transaction.amount, operation.balance.available) == (Decimal("99.9"), 1000)
    assert operation.created_at == datetime(2026, 3, 9, 8, 30, 1, 250_000, UTC)
    assert "queijo" not in repr(event)


def test_keys_of_later_midaz_builds_are_typed():
    def parse_typed(key, payload):
        return decode(build_midaz_record("ledger", key, "e1", payload)).typed

    closed = parse_typed("account.closed", {"id": "a1", "closedAt": "2027-01-05T10:00:00Z"})
    assert (closed.id, closed.closed_at) == ("a1", datetime(2027, 1, 5, 10, tzinfo=UTC))
    part = {"transactionId": "t1", "role": "origin", "status": "APPROVED"}
    payload = {"groupId": "g1", "status": "APPROVED", "ledgerCount": 2, "parts": [part]}
    for name in ("posted", "committed", "canceled", "reverted"):
        group = parse_typed(f"transaction_group.{name}", payload)
        assert (group.group_id, group.status, group.ledger_count) == ("g1", "APPROVED", 2)
        assert (group.parts[0].transaction_id, group.reverted_group_id) == ("t1", None)
    for route in ({"id": "r1"}, {"id": "r1", "ledgerId": None}):
        assert not parse_typed("operation_route.created", route).ledger_id


def test_event_round_trips_through_cloudevents_sdk():
    event = decode(build_midaz_record("crm", "holder.created", "e1", {"a": 1}))
    assert isinstance(event, CloudEvent)
    for structured in (JSONFormat().write(event), event.structured()):
        copy = JSONFormat().read(None, structured)
        assert (copy.get_attributes(), copy.get_data()) == (event.get_attributes(), {"a": 1})
    with pytest.raises(InvalidEvent, match="not a transaction"):
        _ = event.transaction


def test_structured_form_keeps_every_digit():
    record = build_midaz_record("crm", "holder.created", "e1") | {
        "value": b'{"rate": 0.12345678901234567890123}'
    }
    assert json.loads(decode(record).structured(), parse_float=str)["data"] == {
        "rate": "0.12345678901234567890123"
    }


def test_structured_form_keeps_binary_payload():
    record = build_midaz_record(
        "crm", "holder.created", "e1", datacontenttype="image/png", data_base64="x"
    )
    copy = JSONFormat().read(None, decode(record | {"value": b"\x89\xff"}).structured())
    assert copy.get_data() == b"\x89\xff"


@pytest.mark.parametrize(
    ("content_type", "value"),
    [
        ("application/json", b'{"rate": 0.12345678901234567890123}'),
        ("application/json", b""),
        ("image/png", b"\x89\xff"),
        ("text/plain", "Pão".encode()),
    ],
)
def test_structured_record_equals_binary_record(content_type, value):
    record = build_midaz_record("crm", "a.b", "e1", datacontenttype=content_type, sequence="07")
    expected = decode(record | {"value": value})
    event = decode(build_structured_record(record) | {"value": expected.structured()})
    assert (event.body, event.get_attributes()) == (value, expected.get_attributes())
    assert event.sequence == "07"


@pytest.mark.parametrize("value", [b"", b"[]", b"{", b'{"id": {}}', b'{"data_base64": "4111!"}'])
def test_invalid_structured_record_raises_without_quoting_it(value):
    record = build_structured_record(build_midaz_record("crm", "a.b", "e1"))
    with pytest.raises(InvalidEvent, match=r"not a CloudEvent in the JSON format \(\w+\)$"):
        decode(record | {"value": value})


def test_missing_time_is_record_timestamp():
    record = build_midaz_record("crm", "a.b", "e1", time=None)
    for variant in (record, build_structured_record(record, time=None)):
        event = decode(variant, timestamp_ms=1_800_000_000_123)
        assert event.time == datetime(2027, 1, 15, 8, 0, 0, 123_000, UTC)
        assert event.sequence == ""


def test_standard_header_names_are_decoded():
    record = build_midaz_record(
        "ledger", "operation_route.created", "first", resourcetype=None, eventtype=None
    )
    standard = [(name.replace("ce-", "ce_"), value) for name, value in record["headers"]]
    event = decode(
        record
        | {"headers": [*standard, ("ce_id", b"last"), ("other", b"\xff"), ("ce_subject", None)]}
    )
    assert (event.id, event.key, event.subject) == ("last", "operation_route.created", "")


@pytest.mark.parametrize(
    "change",
    [
        *({name: None} for name in ("specversion", "id", "type", "time")),
        *({"id": value} for value in ("", " ", b"\xff", "a\x00b", "x" * 257)),
        *(
            {"time": value}
            for value in ("yesterday", "2026-10-05", "2026-10-05T14:03:07", "2026-13-05T14:03:07Z")
        ),
        {"specversion": "0.3"},
        {"schemaversion": "one"},
    ],
)
def test_invalid_header_is_named_in_error(change):
    with pytest.raises(InvalidEvent, match=f"ce-{next(iter(change))}"):
        decode(build_midaz_record("ledger", "a.b", "e1", **change))


@pytest.mark.parametrize(
    "value",
    [None, b"", b"{", b"\xff", b"{}\x00", b"[" * 200_000, b'{"a": NaN}', b'{}, "id": "other"'],
    ids=range(8),
)
def test_invalid_payload_raises_only_when_parsed(value):
    event = decode(build_midaz_record("ledger", "transaction.posted", "e1") | {"value": value})
    for name in ("data", "transaction"):
        with pytest.raises(InvalidEvent, match="payload is not"):
            getattr(event, name)
    copy = JSONFormat().read(None, event.structured())
    assert (copy.get_id(), copy.get_data()) == ("e1", value or None)


@pytest.mark.parametrize(
    ("value", "data"),
    [
        (b"[1e999, 0.5]", [Decimal("1e999"), 0.5]),
        (rb'["\ud83d", "\ud83e\uddc0\uDDC0", "\\ud83d"]', ["\ufffd", "🧀\ufffd", "\\ud83d"]),
        ('"Pão"'.encode("latin-1"), "P\ufffdo"),
    ],
)
def test_json_accepted_by_go_is_parsed(value, data):
    body = b'{"id": "t1", "metadata": {"a": %s}}' % value
    event = decode(build_midaz_record("ledger", "transaction.posted", "e1") | {"value": body})
    assert event.data["metadata"] == event.transaction.metadata == {"a": data}
    document = json.loads(structured := event.structured())
    assert body in structured or b64decode(document["data_base64"]) == body


@pytest.mark.parametrize(
    ("content_type", "data"),
    [
        ("application/x-ndjson", b"{}"),
        ("application/json-seq", b"{}"),
        ("Application/JSON ; charset=utf-8", {}),
        ("application/vnd.midaz+json", {}),
    ],
)
def test_content_type_selects_json_or_bytes(content_type, data):
    assert (
        decode(build_midaz_record("ledger", "a.b", "e1", datacontenttype=content_type)).data == data
    )


def test_null_field_gets_default_value():
    def parse_transaction(payload):
        return decode(build_midaz_record("ledger", "transaction.posted", "e1", payload)).transaction

    nulls = dict.fromkeys(PAYLOAD) | {"id": "t1", "metadata": {"kept": None}}
    assert parse_transaction(nulls) == parse_transaction({"id": "t1", "metadata": {"kept": None}})
    assert (parse_transaction(nulls).operations, parse_transaction(nulls).metadata) == (
        (),
        {"kept": None},
    )
    [operation] = parse_transaction(
        {"id": "t1", "operations": [{"balance": None, "type": None}]}
    ).operations
    assert (operation.balance.available, operation.type) == (None, "")


def test_invalid_attribute_name_is_omitted_from_structured_form():
    record = build_midaz_record("crm", "a.b", "e1", Upper="x", region="south")
    record["headers"].append(("ce-data", b"x"))
    document = json.loads(decode(record).structured())
    assert (document["data"], document["region"], "Upper" in document) == ({}, "south", False)


VALID_RECORD = build_midaz_record("ledger", "transaction.posted", "e1", PAYLOAD)
noise = st.none() | st.binary(max_size=40) | st.text(max_size=40).map(str.encode)
times = st.from_regex(
    r"\d{4}-[01]\d-[0-3]\dT[0-2]\d:\d\d:\d\d(\.\d{1,12})?(Z|[+-]\d\d:\d\d)", fullmatch=True
)
header = st.tuples(
    st.sampled_from([name for name, _ in VALID_RECORD["headers"]])
    | st.text(max_size=8).map("ce-".__add__),
    noise,
)


@settings(max_examples=1500)
@given(
    st.lists(header | st.tuples(st.just("ce-time"), times.map(str.encode)), max_size=3),
    st.integers(0, 3000),
    noise,
)
def test_corrupted_record_decodes_or_raises_invalid_event(headers, index, splice):
    value = (
        VALID_RECORD["value"]
        if index > 1000
        else VALID_RECORD["value"][:index] + (splice or b"") + VALID_RECORD["value"][index + 1 :]
    )
    event = None
    with suppress(InvalidEvent):
        event = decode(
            VALID_RECORD | {"headers": VALID_RECORD["headers"] + headers, "value": value}
        )
    if event is not None:
        assert json.loads(event.structured())["id"] == event.id
        assert event.time.tzinfo is not None
        for name in ("data", "transaction"):
            with suppress(InvalidEvent):
                getattr(event, name)
