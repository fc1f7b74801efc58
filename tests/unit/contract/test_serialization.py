import json
import re
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import pytest
from django.utils.safestring import SafeString
from hypothesis import given
from hypothesis import strategies as st

from midaz_streaming.contract.lifecycle import classify_status_change
from midaz_streaming.contract.serialization import (
    encode_payload,
    generate_uuid7,
    serialize_decimal,
    serialize_time,
)
from tests.apps.shop.models import Payment


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ("150.50", "150.5"),
        ("1E+3", "1000"),
        ("1e-8", "0.00000001"),
        ("-0", "0"),
        ("0E-8", "0"),
        ("1" * 40 + ".10", "1" * 40 + ".1"),
    ],
)
def test_decimal_has_no_exponent_or_trailing_zeros(value, text):
    assert serialize_decimal(Decimal(value)) == text


@given(st.decimals(allow_nan=False, allow_infinity=False))
def test_decimal_round_trips_in_shortest_form(number):
    text = serialize_decimal(number)
    assert Decimal(text) == number
    assert re.fullmatch(r"0|-?([1-9]\d*(\.\d*[1-9])?|0\.\d*[1-9])", text)


@given(
    st.datetimes(
        datetime(1900, 1, 1), datetime(9000, 1, 1), timezones=st.just(timezone(timedelta(hours=-3)))
    )
)
def test_time_round_trips_in_utc(time):
    text = serialize_time(time)
    assert datetime.fromisoformat(text) == time
    assert re.fullmatch(r"[\d-]{10}T[\d:]{8}(\.\d*[1-9])?Z", text)


@given(st.binary(min_size=10, max_size=10))
def test_generated_id_is_uuid7_with_timestamp(entropy):
    time = datetime(2027, 1, 2, tzinfo=UTC)
    parsed = UUID(text := generate_uuid7(time, entropy))
    assert (str(parsed), parsed.version, parsed.int >> 80) == (text, 7, time.timestamp() * 1000)


def test_encode_payload_converts_python_types():
    payload = {
        "a": [Decimal("1.0"), UUID(int=1), (date(2027, 1, 2), 0.5)],
        3: Payment.Phase.PAID,
        "s": SafeString("x"),
    }
    assert json.loads(encode_payload(payload | {"t": datetime(2027, 1, 2, 0, 0, 0, 500, UTC)})) == {
        "a": ["1", "00000000-0000-0000-0000-000000000001", ["2027-01-02", 0.5]],
        "3": 2,
        "s": "x",
        "t": "2027-01-02T00:00:00.0005Z",
    }


@pytest.mark.parametrize(
    ("before", "after", "has_parent", "event_key"),
    [
        (None, "APPROVED", False, "transaction.posted"),
        (None, "APPROVED", True, "transaction.reverted"),
        ("PENDING", "APPROVED", True, "transaction.committed"),
        ("CANCELED", "APPROVED", False, "transaction.committed"),
        ("APPROVED", "CANCELED", False, "transaction.canceled"),
        (None, "CANCELED", False, None),
        (None, "PENDING", True, None),
        ("APPROVED", "APPROVED", False, None),
        ("APPROVED", "NOTED", False, None),
    ],
)
def test_status_change_gives_lifecycle_event(before, after, has_parent, event_key):
    assert classify_status_change(before, after, has_parent=has_parent) == event_key
