import json
from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from django.db import transaction
from django.db.models import Case, Count, Q, Sum, Value, When
from django.db.models.functions import TruncDay, Upper

from midaz_streaming import tenant
from midaz_streaming.checks import check_settings, find_startup_errors
from testproject.ledger import services
from testproject.ledger.models import Operation, Transaction
from tests.apps.shop.mapping import PAYMENTS, build_payment_settings
from tests.apps.shop.models import CardPayment, Currency, Payment
from tests.support import (
    create_transaction,
    on_all_databases,
    parametrize_databases,
    summarize_event,
)
from tests.unit.contract.samples import PAYLOAD
from tests.writes import execute_sql, list_park_reasons


@on_all_databases
def test_model_with_midaz_field_names_needs_no_mapping(sent):
    time = datetime(2026, 3, 9, 8, 30, 1, 250_000, UTC)
    with transaction.atomic():
        row = create_transaction(
            pk=UUID(int=1, version=4),
            amount=Decimal("99.90"),
            status_description="APPROVED",
            description="Pão & <queijo> 🧀",
            source=["@ana"],
            destination=["@shop"],
            metadata={"till": 3},
        )
        row.operations.create(
            pk=UUID(int=2, version=4),
            type="DEBIT",
            direction="debit",
            amount=Decimal("99.90"),
            account_alias="@ana",
            balance_available=1000,
            balance_on_hold=0,
            balance_version=7,
        )
        for model in (Transaction, Operation):
            model.objects.update(created_at=time, updated_at=time)
    [event] = sent.events
    assert json.dumps(json.loads(event.body)) == json.dumps(PAYLOAD)  # Compares the order too.


@on_all_databases
def test_mapped_model_publishes_midaz_payload(sent, configure):
    configure(**PAYMENTS)
    with transaction.atomic():
        paid = Payment.objects.create(
            phase=2, cents=1050, currency=Currency.objects.create(code="EUR")
        )
        paid.lines.create(value="10.50")
    Payment.objects.update(phase=3)  # Another stored value for the same status.
    refund = Payment.objects.create(phase=2, refund_of=paid)
    Payment.objects.filter(pk=refund.pk).update(phase=9)
    assert sent.summaries == [
        summarize_event("posted", paid),
        summarize_event("reverted", refund),
        summarize_event("canceled", refund),
    ]
    posted, reverted, _ = (event.data for event in sent.events)
    assert (
        posted["amount"],
        posted["assetCode"],
        posted["ledgerId"],
        posted["organizationId"],
    ) == ("10.5", "EUR", "main", "")
    assert not posted.keys() & {"source", "metadata", "parentTransactionId"}
    [line] = posted["operations"]
    assert (line["type"], line["amount"], line["transactionId"]) == (
        "DEBIT",
        {"value": "10.5"},
        str(paid.pk),
    )
    assert (line["createdAt"], line["balanceAffected"]) == (posted["createdAt"], True)
    assert (reverted["parentTransactionId"], reverted["assetCode"], reverted["operations"]) == (
        str(paid.pk),
        "",
        [],
    )


@pytest.mark.parametrize(
    ("values", "states", "expected"),
    [
        ({}, [" Approved", "cancelled", "CANCELED"], ["committed", "canceled"]),
        ({"paid": "APPROVED"}, ["approved", "paid", "cancelled"], ["committed", "canceled"]),
    ],
)
def test_stored_status_names_map_to_midaz_statuses(sent, configure, values, states, expected):
    configure(**build_payment_settings(status="state") | {"STREAMING_STATUS_VALUES": values})
    Payment.objects.create()
    for state in states:
        Payment.objects.update(state=state)
    assert sent.names == expected


@on_all_databases
def test_expressions_and_aggregates_fill_payload_keys(sent, configure):
    fields = build_payment_settings(
        id="reference",
        status=Case(When(cents__gt=0, then=Value("APPROVED")), default=Value("PENDING")),
        amount=Sum("lines__value"),
        description=Count("refunds"),
        source="merchant",
        destination=Value(["@a", "@b"]),
    )
    configure(**fields | {"STREAMING_STATUS_VALUES": {}})
    pending = Payment.objects.create(reference="A-1")
    for value in (2, 3):
        pending.lines.create(value=value)
        pending.refunds.create()
    Payment.objects.filter(pk=pending.pk).update(cents=5)
    sent.wait()
    pending.refunds.create(reference="A-2", cents=5)
    committed, reverted = (event.data for event in sent.events)
    assert [committed[key] for key in ("id", "amount", "description", "source", "destination")] == [
        "A-1",
        "5",
        "2",
        ["acme"],
        ["@a", "@b"],
    ]
    assert (reverted["id"], reverted["parentTransactionId"]) == ("A-2", "A-1")


@on_all_databases
def test_status_in_related_table_publishes_on_foreign_key_change(sent, configure):
    configure(
        **build_payment_settings(status="currency__code")
        | {"STREAMING_STATUS_VALUES": {"OK": "APPROVED"}}
    )
    row = Payment.objects.create()
    row.currency = Currency.objects.create(code="OK")
    row.save(update_fields=["currency"])
    assert sent.summaries == [summarize_event("committed", row)]


@on_all_databases
def test_child_model_publishes_writes_through_parent_model(sent, configure):
    configure(**PAYMENTS | {"STREAMING_TRANSACTION_MODEL": "shop.CardPayment"})
    Payment.objects.create(phase=2)
    card = CardPayment.objects.create(phase=2)
    Payment.objects.update(phase=9)
    assert sent.summaries == [summarize_event("posted", card), summarize_event("canceled", card)]


def test_naive_time_is_converted_from_local_zone(sent, configure):
    configure(USE_TZ=False, TIME_ZONE="America/Sao_Paulo", **PAYMENTS)
    Payment.objects.create(phase=2, made=datetime(2026, 6, 1, 9))
    assert sent.events[0].data["createdAt"] == "2026-06-01T12:00:00Z"


@parametrize_databases("postgresql")
@pytest.mark.parametrize("zone", ["UTC", "America/Sao_Paulo", "Asia/Kolkata"])
@pytest.mark.parametrize("made", ["2026-06-01T12:00:00Z", "1900-01-01T00:00:00Z"])
def test_time_is_equal_in_every_session_time_zone(sent, configure, zone, made):
    configure(**PAYMENTS)
    with transaction.atomic():
        Payment.objects.create(phase=2, made=made)
        execute_sql(f"SET LOCAL TIME ZONE '{zone}'")
    assert sent.events[0].data["createdAt"] == made


def test_time_truncated_in_another_zone_is_converted_to_utc(sent, configure):
    configure(**build_payment_settings(createdAt=TruncDay("made", tzinfo=ZoneInfo("Asia/Tokyo"))))
    Payment.objects.create(phase=2, made="2026-06-01T12:00:00Z")
    assert sent.events[0].data["createdAt"] == "2026-05-31T15:00:00Z"


@parametrize_databases("postgresql")
def test_infinite_time_parks_only_its_event(sent, configure):
    configure(**PAYMENTS)
    with transaction.atomic():
        infinite, finite = Payment.objects.create(phase=2), Payment.objects.create(phase=2)
        execute_sql(f"UPDATE shop_payment SET made = 'infinity' WHERE id = {infinite.pk}")
    assert sent.summaries == [summarize_event("posted", finite)]
    assert list_park_reasons() == ["payload"]


def test_event_has_tenant_of_its_write(sent, configure):
    create_transaction()
    assert sent.events[0].tenant_id == sent.events[0].partition_key == "default"
    configure(STREAMING_TENANT_RESOLVER=lambda: "resolved")
    with transaction.atomic():
        for name in ("a", 7):
            with tenant(name):
                create_transaction()
        create_transaction()
    configure(**build_payment_settings(tenantId="merchant"))
    with tenant("outranked"):
        Payment.objects.create(phase=2)
    assert [event.tenant_id for event in sent.events] == ["default", "a", "7", "resolved", "acme"]


def test_transaction_partition_key_is_shared_by_reversals(sent, configure):
    configure(STREAMING_PARTITION_KEY=" Transaction ")
    original = create_transaction()
    create_transaction(parent_transaction=create_transaction(parent_transaction=original))
    assert [event.partition_key for event in sent.events] == [str(original.pk)] * 3


def test_payload_hook_removes_and_adds_keys(sent, configure):
    def edit_payload(payload):
        del payload["description"]
        payload["rate"] = Decimal("1.50")

    configure(STREAMING_PAYLOAD_HOOK=edit_payload)
    services.post("@a", "@b", Decimal(1), description="private")
    assert "description" not in sent.events[0].data
    assert sent.events[0].data["rate"] == "1.5"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"STREAMING_TRANSACTION_MODEL": "shop.Nothing"}, "must name an installed model"),
        ({"STREAMING_TRANSACTION_MODEL": "Payment"}, "app_label.ModelName"),
        ({"STREAMING_TRANSACTION_MODEL": ""}, "STREAMING_TRANSACTION_MODEL is empty"),
        ({"STREAMING_TRANSACTION_FIELDS": {}}, "no usable field 'status'"),
        ({"STREAMING_TRANSACTION_FIELDS": {"status": "phase"}}, "['parentTransactionId']"),
        (build_payment_settings(status=None), "['status']"),
        (build_payment_settings(status=Upper(Value("approved"))), "depend on a column"),
        (build_payment_settings(asetCode="merchant"), "Did you mean 'assetCode'"),
        (build_payment_settings(assetCode="currency__kode"), "['assetCode'] does not work"),
        (build_payment_settings(amount="lines__value"), "many values"),
        (build_payment_settings(amount="made"), "from a field of the type DateTimeField"),
        (build_payment_settings(**{"metadata.a": "nope"}), "['metadata.a'] does not work"),
        (build_payment_settings(**{"metadata.a.b": "state"}), "unknown key 'metadata.a.b'"),
        (build_payment_settings(feesSkipped=True), "Value(...)"),
        (build_payment_settings(operations="currency"), "one of ['refunds', 'lines']"),
        ({"STREAMING_OPERATION_FIELDS": {"amount": "nope"}}, "STREAMING_OPERATION_FIELDS"),
        ({"STREAMING_STATUS_VALUES": {}}, "can never be APPROVED"),
        ({"STREAMING_STATUS_VALUES": {2: "APROVED"}}, "not one of"),
        ({"STREAMING_STATUS_VALUES": {5: "APPROVED"}}, "not among"),
        ({"STREAMING_STATUS_VALUES": {"paid": "APPROVED"}}, "can't hold"),
    ],
)
def test_invalid_transaction_mapping_fails_startup(configure, changes, message):
    configure(
        STREAMING_ENABLED=True,
        STREAMING_BACKEND="noop",
        STREAMING_CLOUDEVENTS_SOURCE="shop",
        **PAYMENTS | changes,
    )
    [error] = find_startup_errors()
    assert error.id == "midaz_streaming.E005"
    assert message in error.msg


def test_check_names_every_missing_entry(sent, configure):
    configure(STREAMING_TRANSACTION_MODEL="shop.Payment")
    [error] = check_settings()
    assert error.msg.count("Set STREAMING_TRANSACTION_FIELDS") == 5
    configure(**PAYMENTS | {"STREAMING_OPERATION_FIELDS": {}})
    assert [message.id for message in check_settings()] == ["midaz_streaming.W002"]


def test_required_keys_mapped_to_none_have_defaults(sent, configure):
    configure(
        **build_payment_settings(
            amount=None, assetCode=None, operations=None, parentTransactionId=None
        )
    )
    Payment.objects.create(phase=2, refund_of=Payment.objects.create())
    [event] = sent.events
    assert (event.key, event.data["operations"], "amount" in event.data) == (
        "transaction.posted",
        [],
        False,
    )


@on_all_databases
def test_metadata_entries_are_added_to_stored_metadata(sent, configure):
    configure(
        STREAMING_TRANSACTION_FIELDS={
            "metadata.reference": "description",
            "metadata.grossAmount": "amount",
            "metadata.parent": "parent_transaction",
        },
        STREAMING_OPERATION_FIELDS={"metadata.side": "type"},
    )
    with transaction.atomic():
        row = create_transaction(description="R-1", metadata={"till": 3, "reference": "stored"})
        row.operations.create(type="DEBIT", amount=1)
    [event] = sent.events
    assert event.data["metadata"] == {"till": 3, "reference": "R-1", "grossAmount": "1"}
    assert event.data["operations"][0]["metadata"] == {"side": "DEBIT"}
    assert list(event.data)[-5:-3] == ["metadata", "feesSkipped"]


def test_metadata_entry_without_stored_metadata_is_omitted_when_null(sent, configure):
    configure(**build_payment_settings(**{"metadata.currency": "currency__code"}))
    Payment.objects.create(phase=2, currency=Currency.objects.create(code="EUR"))
    Payment.objects.create(phase=2)
    assert [event.data.get("metadata") for event in sent.events] == [{"currency": "EUR"}, None]


@on_all_databases
def test_operation_filter_that_matches_nothing_gives_empty_list(sent, configure):
    configure(STREAMING_OPERATION_FILTER=Q(type__in=[]))
    with transaction.atomic():
        create_transaction().operations.create(type="DEBIT", amount=1)
    assert [event.data["operations"] for event in sent.events] == [[]]
