"""The ordering key of tracked and custom events, and the validation of custom payloads."""

from dataclasses import dataclass

import pytest
from django.db import transaction

from midaz_streaming import EventType, InvalidEvent, publish, register, tenant
from midaz_streaming.contract.ordering import OrderingKey, hash_ordering_key, list_ordering_keys
from midaz_streaming.testing import build_event
from tests.apps.shop.models import Customer, Tag
from tests.integration.mapping.conftest import track  # noqa: F401
from tests.recorder import RecordingBackend
from tests.servers import wait_until
from tests.support import create_transaction, run_command
from tests.writes import list_park_reasons

# ruff: noqa: F811


def test_parked_event_blocks_only_same_resource_and_subject(sent, track):
    track(Tag, "item", fields={"name": "name"})
    track(Customer, "customer", fields={"email": "email"})
    with tenant(""):
        Tag.objects.create(pk=1)
    Tag.objects.update(name="changed")
    Customer.objects.create(pk=1)
    assert [event.key for event in sent.events] == ["customer.created"]
    run_command("streaming_requeue", "--tenant", "default")
    wait_until(lambda: len(RecordingBackend.events) == 3)
    assert [event.key for event in sent.events[1:]] == ["item.created", "item.updated"]


@pytest.mark.parametrize("is_reversal", [False, True])
def test_custom_event_of_transaction_waits_for_its_parked_original(sent, track, is_reversal):
    register(EventType("transaction", "noted"))
    with tenant(""), transaction.atomic():
        row = create_transaction()
    if is_reversal:
        row = create_transaction(parent_transaction=row)
    publish("transaction.noted", {}, subject=row.pk)
    assert (sent.events, list_park_reasons()) == ([], ["tenant"])
    run_command("streaming_requeue", "--tenant", "default")
    expected = ["posted", "reverted", "noted"] if is_reversal else ["posted", "noted"]
    wait_until(lambda: len(RecordingBackend.events) == len(expected))
    assert sent.names == expected


@pytest.mark.parametrize("enabled", [True, False])
def test_publish_rejects_data_that_violates_payload_type(sent, track, configure, enabled):
    @dataclass
    class Shipped:
        parcels: int

    configure(STREAMING_ENABLED=enabled)
    register(EventType("order", "shipped", payload_type=Shipped))
    with pytest.raises(InvalidEvent, match="parcels"):
        publish("order.shipped", {"parcels": "two"})
    publish("order.shipped", {"parcels": 2})
    publish("order.shipped", Shipped(3))
    expected = [2, 3] if enabled else []
    assert sorted(event.data["parcels"] for event in sent.events) == expected


def test_stored_ordering_key_equals_that_of_release_0_2_0():
    assert hash_ordering_key("transaction", "1") == 3988569682904130828
    assert hash_ordering_key("invoice", "1", schema="a", tenant="b") == 6257990255484140657


def test_reversal_has_ordering_keys_of_itself_and_its_parent():
    data = {"parentTransactionId": 1}
    reversal = build_event("transaction.reverted", data, subject="2", tenant_id="acme")
    entity = build_event("item.updated", data, subject="2", tenant_id="acme")
    assert list_ordering_keys(reversal) == (
        OrderingKey("acme", "transaction", "2"),
        OrderingKey("acme", "transaction", "1"),
    )
    assert list_ordering_keys(entity) == (OrderingKey("acme", "item", "2"),)
