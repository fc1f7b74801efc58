"""`EventType(payload_type=)`: validation in `publish()`, the schema, and its compatibility."""

import json
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Literal

import jsonschema
import msgspec
import pytest
from django.core.management import CommandError

from midaz_streaming import EventType, InvalidEvent, publish, register
from tests.support import run_command


@dataclass
class Fee:
    amount: Decimal


class Payout(msgspec.Struct, rename="camel"):
    merchant_id: str
    due_at: datetime
    fees: list[Fee]
    speed: Literal["instant", "standard"] = "standard"


class Category(msgspec.Struct):
    name: str
    children: list[Category]


DUE_AT = datetime(2027, 1, 2, 3, 4, 5, 500_000, UTC)
PAYOUT = {"merchantId": "m1", "dueAt": DUE_AT, "fees": [{"amount": Decimal("1.50")}]}


@pytest.fixture
def payout_type(isolated_catalog):
    return register(EventType("payout", "requested", payload_type=Payout))


def test_dict_and_struct_payloads_match_the_schema(db, payout_type, published):
    publish("payout.requested", PAYOUT)
    publish("payout.requested", Payout("m1", DUE_AT, [Fee(Decimal("1.50"))]))
    from_dict, from_struct = (event.data for event in published.events)
    expected = {"merchantId": "m1", "dueAt": "2027-01-02T03:04:05.5Z", "fees": [{"amount": "1.5"}]}
    assert (from_dict, from_struct) == (expected, expected | {"speed": "standard"})
    document = json.loads(run_command("streaming_manifest", "--asyncapi"))
    schema = document["components"]["messages"]["payout.requested"]["payload"]
    validator = jsonschema.Draft202012Validator(schema | {"components": document["components"]})
    assert validator.is_valid(from_dict)
    assert not validator.is_valid(from_dict | {"fees": [{"amount": 1.5}]})


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"merchantId": "m1"}, "missing required field `dueAt`"),
        (PAYOUT | {"merchantId": 7}, "Expected `str`, got `int` - at `$.merchantId`"),
        (PAYOUT | {"speed": "slow"}, "at `$.speed`"),
        (PAYOUT | {"fees": [{"amount": 1.5}]}, "got `float` - at `$.fees[0].amount`"),
        (Payout(None, DUE_AT, []), "got `null` - at `$.merchantId`"),
    ],
)
def test_publish_rejects_mismatching_payload_while_streaming_is_off(payout_type, data, message):
    with pytest.raises(InvalidEvent, match=f"does not match Payout: .*{re.escape(message)}"):
        publish("payout.requested", data)


@pytest.mark.parametrize(
    "payload_type", [dict, Fee(Decimal(1)), msgspec.defstruct("Opaque", [("value", re.Pattern)])]
)
def test_event_type_rejects_unusable_payload_type(payload_type):
    with pytest.raises(InvalidEvent, match="payload_type"):
        EventType("payout", "requested", payload_type=payload_type)


@pytest.mark.parametrize(
    ("old_field", "new_field", "message"),
    [
        (("a", list[Fee]), ("a", list[Category]), "the key 'a[].amount' was removed or renamed."),
        (("a", Fee), ("a", Fee | None), "the key 'a' can now be null."),
        (("a", Fee), ("a", str), "the key 'a' changed its type from object to string."),
        (("a", dict[str, int]), ("a", dict[str, str]), "'a.*' changed its type from integer"),
        (("a", tuple[int, int]), ("a", tuple[int, str]), "'a[1]' changed its type from integer"),
        (("a", str), ("a", str, ""), "the key 'a' can now be left out."),
        (("a", Category), ("a", Category), None),
        (("a", Literal["x"]), ("a", Literal["x", "y"]), None),
        (("a", str | None, None), ("a", str), None),
    ],
)
def test_check_compares_custom_payload_types(
    isolated_catalog, tmp_path, old_field, new_field, message
):
    def declare_field(field):
        payload_type = msgspec.defstruct("Body", [field])
        isolated_catalog["a.b"] = EventType("a", "b", payload_type=payload_type)

    saved = tmp_path / "asyncapi.json"
    declare_field(old_field)
    saved.write_text(run_command("streaming_manifest", "--asyncapi"))
    declare_field(new_field)
    if message is None:
        assert "still published" in run_command("streaming_manifest", "--check", saved)
    else:
        with pytest.raises(CommandError, match=re.escape(message)):
            run_command("streaming_manifest", "--check", saved)
