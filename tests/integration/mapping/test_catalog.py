"""Midaz's own resources, and what start-up refuses."""

import json
import logging
from datetime import UTC, datetime
from decimal import Decimal

import jsonschema
import msgspec
import pytest
from django.core.exceptions import ImproperlyConfigured
from django.core.management import CommandError
from django.db import transaction
from django.db.models import CharField, Q, Value
from django.db.models.functions import Concat

from midaz_streaming import EventType, InvalidEvent, register, suppress
from midaz_streaming.checks import check_settings
from midaz_streaming.conf import conf
from midaz_streaming.contract import midaz
from midaz_streaming.contract.lifecycle import STATUS_AFTER
from midaz_streaming.contract.payload import derive_payload_keys
from midaz_streaming.testing import build_event
from testproject.ledger import services
from testproject.ledger.models import LEDGER, ORGANIZATION, Account, Holder
from tests.apps.shop.mapping import PAYMENTS
from tests.apps.shop.models import Customer, Invoice, Payment
from tests.integration.mapping.conftest import get_payload_schema
from tests.support import create_transaction, on_all_databases, run_command, summarize_event

PAST_TIME = datetime(2020, 1, 2, 3, 4, 5, 678, UTC)
SCOPE = {"organizationId": str(ORGANIZATION), "ledgerId": str(LEDGER)}
AS_TRANSACTION = {
    "status": Value("APPROVED"),
    "amount": "total",
    "assetCode": Value("BRL"),
    "parentTransactionId": None,
    "operations": "items",
}


@on_all_databases
def test_account_payloads_have_midaz_keys_in_wire_order(sent):
    with transaction.atomic():
        row = Account.objects.create(name="Ana", alias="@ana")
        Account.objects.update(created_at=PAST_TIME, updated_at=PAST_TIME)
    Account.objects.update(blocked=True)
    Account.objects.all().delete()
    created, updated, deleted = sent.events
    scope, time = {"id": str(row.pk), **SCOPE, "name": "Ana"}, "2020-01-02T03:04:05Z"
    nulls = dict.fromkeys(("portfolioId", "segmentId", "parentAccountId", "entityId", "holderId"))
    assert created.body == msgspec.json.encode(
        {**scope, "assetCode": "BRL", "type": "deposit", **nulls, "alias": "@ana"}
        | {"status": {"code": "ACTIVE"}, "blocked": False, "holderCheckSkipped": False}
        | {"createdAt": time, "updatedAt": time}
    )
    assert updated.body == msgspec.json.encode(
        {**scope, "portfolioId": None, "segmentId": None, "entityId": None}
        | {"status": {"code": "ACTIVE"}, "blocked": True, "updatedAt": time}
    )
    assert list(deleted.data) == ["id", *SCOPE, "portfolioId", "deletedAt"]
    assert deleted.typed.deleted_at == deleted.time.replace(microsecond=0)
    assert (updated.typed.blocked, updated.typed.status.code) == (True, "ACTIVE")
    for event in sent.events:
        jsonschema.validate(event.data, get_payload_schema(event.key))


def test_crm_and_fee_events_leave_out_names_and_amounts(sent):
    soft, hard = (Holder.objects.create(name="private", crm_id="7") for _ in range(2))
    Holder.objects.filter(pk=soft.pk).update(archived=True)
    Holder.objects.filter(pk=hard.pk).delete()
    paid = services.post("@a", "@b", Decimal(5), fee=Decimal("0.25"))
    events = {(event.key, event.subject): event.data for event in sent.events}
    assert list(events["holder.created", str(soft.pk)].items())[2:4] == [
        ("type", "NATURAL_PERSON"),
        ("externalId", "7"),
    ]
    kinds = [events["holder.deleted", str(row.pk)]["deletionType"] for row in (soft, hard)]
    fee = events["fee_charge.applied", str(paid.pk)]
    assert kinds == ["soft", "hard"]
    assert list(fee) == ["transactionId", *SCOPE, "feePackageId", "appliedAt"]
    assert "private" not in str(events)


def test_midaz_lists_and_optional_objects_have_midaz_defaults(sent, track):
    track(Invoice, "instrument", fields={"relatedParties": "items"})
    track(Invoice, "transaction_route", fields={"operationRouteIds": "tags"})
    track(Invoice, "operation_route", fields={"account.validIf": "details"})
    with transaction.atomic():
        row = Invoice.objects.create(details={"type": "a"})
        item, tag = row.items.create(), row.tags.create()
    Invoice.objects.create()
    Invoice.objects.filter(pk=row.pk).update(deleted_at=PAST_TIME)
    full, empty = (
        {
            event.key: event.data
            for event in sent.events
            if (event.subject == str(row.pk)) is is_full
        }
        for is_full in (True, False)
    )
    party = {"relatedPartyId": str(item.pk), "role": "payer"}
    assert full["instrument.created"]["relatedParties"] == [party]
    assert full["transaction_route.created"]["operationRouteIds"] == [str(tag.pk)]
    assert full["operation_route.created"]["account"] == {"validIf": {"type": "a"}}
    assert full["instrument.deleted"]["deletedAt"] == "2020-01-02T03:04:05Z"
    assert empty["instrument.created"]["relatedParties"] is None
    assert "operationRouteIds" not in empty["transaction_route.created"]
    assert "account" not in empty["operation_route.created"]


@pytest.mark.parametrize("key", sorted(midaz.EVENT_KEYS - STATUS_AFTER.keys()))
def test_every_midaz_entity_event_is_published_and_decoded(db, track, published, key):
    resource, name = key.split(".")
    subject = dict.fromkeys(midaz.get_subject_keys(key), "pk")
    standard = name in ("created", "updated", "deleted")
    track(Customer, resource, fields=subject, facts={} if standard else {name: Q()})
    pk = Customer.objects.create().pk
    Customer.objects.all().delete()
    # An update needs a mapped column, so `created` stands in for it as a payload to read.
    event = published.assert_published(key.replace(".updated", ".created"))
    assert event.subject == ":".join([str(pk)] * len(subject))
    jsonschema.validate(event.data, get_payload_schema(event.key))
    typed = build_event(key, event.data | {"addedLater": 1}).typed
    assert set(msgspec.to_builtins(typed)) == {
        path.partition(".")[0] for path in midaz.get_payload_keys(key)
    }


def test_transaction_group_lists_its_parts(sent, track):
    fields = {"groupId": "pk", "status": "state", "ledgerCount": Value(2), "parts": "items"}
    fields |= {"parts.transactionId": "pk", "parts.status": Value("APPROVED")}
    track(Invoice, "transaction_group", fields=fields, facts={"posted": Q(state="APPROVED")})
    with transaction.atomic():
        group = Invoice.objects.create(state="APPROVED")
        part = group.items.create(role="origin")
    [event] = sent.events
    assert (event.key, event.subject) == ("transaction_group.posted", str(group.pk))
    assert list(event.data) == [
        "groupId",
        "status",
        "assetCode",
        "ledgerCount",
        "parts",
        "occurredAt",
    ]
    assert event.typed.parts == (
        midaz.GroupPart(transaction_id=str(part.pk), role="origin", status="APPROVED"),
    )
    assert (event.typed.status, event.typed.ledger_count) == ("APPROVED", 2)


@pytest.mark.parametrize("data", [{"id": "1"}, {"id": "1", "ledgerId": None}])
def test_route_without_ledger_is_decoded(data):
    for key in ("operation_route.created", "transaction_route.deleted"):
        assert build_event(key, data).typed.ledger_id == ""


def test_typed_payload_decodes_only_midaz_events():
    assert len(midaz.EVENT_KEYS) == 54
    for struct in (midaz.Transaction, midaz.Operation):
        paths = derive_payload_keys(struct)
        names = dict.fromkeys(path.partition(".")[0] for path in paths)
        assert list(struct.__struct_encode_fields__) == list(names)
    changed = build_event(
        "balance.changed", {"available": "1.5", "version": 3, "alias": None}
    ).typed
    assert (changed.available, changed.version, changed.alias) == (Decimal("1.5"), 3, None)
    with pytest.raises(InvalidEvent, match="not one of Midaz's"):
        _ = build_event("order.placed").typed


def test_registered_event_type_overrides_tracked_default(track, client):
    registered = register(EventType("invoice", "created", description="Before."))
    track(Invoice, "invoice", fields={"total": "total", "late": "deleted_at"})
    register(EventType("invoice", "deleted", description="After."))
    register(" balance.changed")
    entries = {
        entry["key"]: entry for entry in client.get("/v1/streaming/manifest").json()["events"]
    }
    assert [
        entries[f"invoice.{name}"].get("description") for name in ("created", "updated", "deleted")
    ] == [
        registered.description,
        None,
        "After.",
    ]
    assert get_payload_schema("invoice.updated")["properties"]["late"]["format"] == "date-time"
    assert "operationId" in get_payload_schema("balance.changed")["required"]
    with pytest.raises(InvalidEvent, match=r"Did you mean 'balance\.changed'"):
        register("balance.chnaged")


@pytest.mark.parametrize(
    ("resource", "options", "message"),
    [
        ("holder", {"fields": {"externlId": "note"}}, "Did you mean 'externalId'"),
        ("account", {"fields": {"credit": "total"}}, "'account' is one of Midaz's resources"),
        ("account", {"fields": {"credit": "total"}}, "pick another resource name"),
        ("invoice", {"deleted_fields": ["total"]}, "deleted_fields has 'total', which is not one"),
        ("invoice", {"fields": {"items": "items", "items.a": "nope"}}, "['items.a'] does not"),
        ("holder", {"deleted": Q(nope=1)}, "deleted does not work"),
        ("invoice", {"fields": {"total": "totl"}}, "['total'] does not work"),
        ("invoice", {"facts": {"big": Q(items__amount=1)}}, "many values"),
        ("fee_charge", {"facts": {"applied": Q()}}, "['transactionId'] to the field"),
        ("transaction", {"fields": AS_TRANSACTION}, "default manager of shop.Item hides rows"),
        (
            "transaction",
            {"fields": AS_TRANSACTION | {"status": Value("PAID")}},
            "never be APPROVED",
        ),
    ],
)
def test_invalid_entity_mapping_fails_check(sent, track, resource, options, message):
    track(Invoice, resource, **options)
    [error] = check_settings()
    assert (error.id, message in error.msg) == ("midaz_streaming.E005", True), error.msg


@pytest.mark.parametrize(
    ("resource", "options", "message"),
    [
        ("balance", {"facts": {"config_chnged": Q()}}, "balance.config_changed"),
        ("invoice", {"facts": {"created": Q()}}, "can only be None"),
        ("invoice", {"deleted": "archived"}, "Q objects"),
        ("invoice", {"statuses": {1: "APPROVED"}}, "only the resource 'transaction'"),
        ("transaction", {"facts": {"big": Q()}}, "only the lifecycle's events"),
        ("fee_charge", {}, "has no events"),
        ("holder", {"deleted_fields": ["type"]}, "keeps Midaz's payloads"),
        ("transaction", {"schema_version": "2.0.0"}, "takes no schema_version"),
        ("transaction", {"operation_filter": "removed"}, "a Q object or None"),
        ("invoice", {"payload_hook": "billing.redact"}, "takes a function"),
    ],
)
def test_track_rejects_contradictory_arguments(track, resource, options, message):
    with pytest.raises(ImproperlyConfigured, match=message):
        track(Invoice, resource, **options)


@on_all_databases
def test_append_only_ledger_publishes_filtered_operations(sent, track):
    track(Invoice, "transaction", fields=AS_TRANSACTION, operation_filter=Q(removed=False))
    with transaction.atomic():
        row = Invoice.objects.create(total=3)
        for amount in (3, 4):
            row.items.create(amount=amount, removed=amount == 4)
    row.save()
    Invoice.objects.update(total=4)
    first = create_transaction()
    assert sorted(sent.summaries) == sorted(
        [summarize_event("posted", row), summarize_event("posted", first)]
    )
    assert [operation["amount"] for operation in sent.events[0].data["operations"]] == [
        {"value": "3"}
    ]


def test_ids_that_could_collide_fail_check(sent, track, configure):
    configure(**PAYMENTS)
    prefixed = Concat(Value("invoice-"), "pk", output_field=CharField())
    track(Invoice, "transaction", fields=AS_TRANSACTION | {"id": prefixed}, operation_filter=None)
    assert check_settings() == []
    paid, invoice = Payment.objects.create(pk=5, phase=2), Invoice.objects.create(pk=5)
    assert sorted(sent.summaries) == [
        summarize_event("posted", paid),
        ("posted", f"invoice-{invoice.pk}"),
    ]
    nothing = dict.fromkeys(("amount", "operations"))
    track(Customer, "transaction", fields=AS_TRANSACTION | nothing)
    assert "ids could collide" in check_settings()[0].msg


def test_return_to_approved_publishes_and_logs_warning(sent, caplog):
    row = create_transaction()
    for row.status in ("CANCELED", "APPROVED"):
        row.save()
    assert sent.names == ["posted", "canceled", "committed"]
    [warning] = [record for record in caplog.records if record.levelno == logging.WARNING]
    assert "book it twice" in warning.message


def test_backfill_reports_skipped_model(sent, track):
    track(Customer, "holder")
    assert "Left out shop.Customer" in run_command("streaming_backfill", "--before", "2100-01-01")


def test_status_previews_and_backfill_covers_tracked_rows(sent):
    with suppress():
        paid = create_transaction("PENDING")
        paid.fees.create(amount=1)
        holder, archived = Holder.objects.create(), Holder.objects.create(archived=True)
        account = Account.objects.create(holder=holder)
    preview = json.loads(run_command("streaming_status", "--row", "account", str(account.pk)))
    assert (preview["fact"], preview["payload"]["holderId"]) == ("account.created", str(holder.pk))
    assert (
        json.loads(run_command("streaming_status", "--row", "holder", str(archived.pk)))["fact"]
        is None
    )
    with pytest.raises(CommandError, match="Tracked: account, fee_charge, holder, transaction"):
        run_command("streaming_status", "--row", "acount", "1")
    backfill = ("streaming_backfill", "--before", "2100-01-01", "--include-suppressed", "--send")
    assert "Sent 3" in run_command(*backfill)
    expected = [
        summarize_event("applied", paid),
        summarize_event("created", holder),
        summarize_event("created", account),
    ]
    assert sorted(sent.summaries) == sorted(expected)
    ids = {event.id for event in sent.events}
    run_command(*backfill, "--resource", "holder")
    assert (len(sent.events), {event.id for event in sent.events}) == (3, ids)


def test_plaintext_sasl_setting_accepts_midaz_alias(configure):
    configure(STREAMING_ALLOW_PLAINTEXT_SASL="true")
    assert (conf.sasl_allow_plaintext, check_settings()) == (True, [])
