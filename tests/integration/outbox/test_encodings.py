"""The database's limits on text are not the event's."""

import pytest
from django.core.management import call_command
from django.db import transaction

from midaz_streaming import publish, tenant
from midaz_streaming.models import EventLogEntry
from testproject.ledger.models import Transaction
from tests.conftest import use_database
from tests.support import create_transaction, parametrize_databases, run_command
from tests.writes import in_and_out_of_atomic, list_park_reasons, on_each_vendor

EMOJI = "\N{MONEY BAG}"


@pytest.fixture
def narrow_database(database, request):
    """A database that has no emoji, in place of the usual one."""
    vendor = request.node.callspec.params["database"]
    encoding = "LATIN1" if vendor == "postgresql" else "utf8mb3"
    with use_database(
        "default", request.getfixturevalue(vendor).create("narrow", encoding=encoding)
    ):
        for app in ("ledger", "midaz_streaming"):
            call_command("migrate", app, verbosity=0)
        yield


@pytest.mark.slow
@parametrize_databases("postgresql", "mariadb", "mysql")
def test_text_outside_database_encoding_is_delivered(narrow_database, sent, configure):
    def run_hook(payload):
        if payload["amount"] in refused:
            raise ValueError(EMOJI)
        return payload | {"description": EMOJI}

    refused = {"2"}
    configure(STREAMING_PAYLOAD_HOOK=run_hook)
    with tenant(EMOJI):
        with transaction.atomic():
            create_transaction()
            create_transaction(amount=2)
            publish("order.placed", {"description": EMOJI}, subject=EMOJI)
        create_transaction()
        publish("order.placed", {"description": EMOJI}, subject=EMOJI)
    assert Transaction.objects.count() == 3
    assert (len(sent.events), list_park_reasons()) == (4, ["hook"])

    refused.clear()
    run_command("streaming_requeue")
    assert [(item.data["description"], item.tenant_id) for item in sent.events] == [
        (EMOJI, EMOJI)
    ] * 5
    assert sent.summaries.count(("placed", EMOJI)) == 2
    assert [entry.tenant for entry in EventLogEntry.objects.all()] == [EMOJI] * 5


@on_each_vendor
@in_and_out_of_atomic
def test_large_metadata_is_delivered_whole(sent, block):
    metadata = {"note": "x" * 300_000}
    with block():
        row = create_transaction(metadata=metadata)
        for amount in (1, 2):
            row.operations.create(amount=amount, metadata=metadata)
    Transaction.objects.update(status="CANCELED")
    assert sent.names == ["posted", "canceled"]
    for event in sent.events:
        assert [item["metadata"] for item in (event.data, *event.data["operations"])] == [
            metadata
        ] * 3
