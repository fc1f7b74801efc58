"""Derived schemas, `streaming_manifest --check`, fingerprints, versions and personal data."""

import json
import re
import sys
from subprocess import check_output

import pytest
from django.core.management import CommandError, call_command
from django.db import transaction
from django.db.models import Value

from midaz_streaming import EventType, InvalidEvent, register
from midaz_streaming.checks import check_settings, find_startup_errors
from tests.apps.shop.models import Customer, Invoice, Payment
from tests.integration.mapping.conftest import get_payload_schema, replace_invoice_mapping
from tests.integration.mapping.test_catalog import AS_TRANSACTION
from tests.support import run_command
from tests.writes import list_park_reasons

FIELDS = {"total": "total", "note": "note", "items": "items", "items.amount": "amount"}


@pytest.fixture
def saved_document(track, tmp_path):
    track(Invoice, "invoice", fields=FIELDS)
    path = tmp_path / "asyncapi.json"
    path.write_text(run_command("streaming_manifest", "--asyncapi"))
    return path


def test_schema_has_required_keys_nullability_formats_and_choices(track):
    fields = {"phase": "phase", "made": "made", "currency": "currency__code", "kind": Value("card")}
    track(Payment, "payment", fields=fields | {"refund.of": "refund_of", "kinds": "lines__kind"})
    assert get_payload_schema("payment.created") == {
        "type": "object",
        "properties": {
            "id": {"type": "string"},
            "phase": {"type": "integer", "enum": [1, 2, 3, 9]},
            "made": {"type": "string", "format": "date-time"},
            "currency": {"type": ["string", "null"]},
            "kind": {"type": "string"},
            "refund": {
                "type": "object",
                "properties": {"of": {"type": ["string", "null"]}},
                "required": ["of"],
            },
            "kinds": {"type": "array", "items": {"type": "string"}},
        },
        "required": ["id", "phase", "made", "currency", "kind", "refund", "kinds"],
    }
    assert list(get_payload_schema("payment.deleted")["properties"]) == ["id"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"total": None}, "invoice.created: the key 'total' was removed or renamed"),
        (
            {"total": None, "sum": "total"},
            "invoice.updated: the key 'total' was removed or renamed",
        ),
        ({"note": "customer__archived"}, "'note' changed its type from string to boolean"),
        ({"note": "created_at"}, "'note' changed its type from string to string (date-time)"),
        ({"note": "customer__email"}, "the key 'note' can now be null"),
        ({"items.amount": "removed"}, "the key 'items[].amount' changed its type"),
    ],
)
def test_check_names_breaking_key_unless_major_changes(track, saved_document, changes, message):
    replace_invoice_mapping(track, fields=FIELDS | changes, schema_version="1.1.0")
    with pytest.raises(CommandError, match=re.escape(message)) as raised:
        run_command("streaming_manifest", "--check", saved_document)
    assert raised.value.returncode == 1
    replace_invoice_mapping(track, fields=FIELDS | changes, schema_version="2.0.0")
    output = run_command("streaming_manifest", "--check", saved_document)
    assert "invoice.created changed its major version from 1 to 2" in output


def test_check_accepts_added_key_and_added_major(track, saved_document):
    replace_invoice_mapping(track, fields=FIELDS | {"state": "state", "items.role": "role"})
    track(Invoice, "invoice", fields={"sum": "total"}, schema_version="2.0.0")
    output = run_command("streaming_manifest", "--check", saved_document)
    assert output == f"Every event of {saved_document} is still published.\n"


def test_check_fails_on_disabled_event(track, saved_document):
    replace_invoice_mapping(track, fields=FIELDS, facts={"updated": None})
    with pytest.raises(CommandError, match=r"invoice\.updated is no longer published"):
        run_command("streaming_manifest", "--check", saved_document)


@pytest.mark.parametrize("content", ["", "3", '{"asyncapi": "3.0.0", "channels": []}'])
def test_check_rejects_malformed_document(tmp_path, content):
    (tmp_path / "saved.json").write_text(content)
    with pytest.raises(CommandError, match="not a readable manifest or AsyncAPI document"):
        run_command("streaming_manifest", "--check", tmp_path / "saved.json")


def test_misspelled_field_fails_checks_while_streaming_is_off(db, track, saved_document):
    track(Customer, "customer", fields={"email": "emial"})
    for command in (["check"], ["streaming_manifest", "--check", saved_document]):
        with pytest.raises(CommandError, match=r"\['email'\] does not work.*'emial'"):
            call_command(*command)
    assert find_startup_errors() == []  # A server still starts.


def test_two_majors_are_published_with_lower_major_first(sent, track):
    track(Invoice, "invoice", fields={"money.total": "total"}, schema_version="2.0.0")
    track(Invoice, "invoice", fields={"total": "total"}, schema_version="1.2.0")
    row_id = str(Invoice.objects.create(total=1).pk)
    Invoice.objects.update(total=2)
    assert [(event.key, event.schema_version, event.data) for event in sent.events] == [
        ("invoice.created", "1.2.0", {"id": row_id, "total": "1"}),
        ("invoice.created", "2.0.0", {"id": row_id, "money": {"total": "1"}}),
        ("invoice.updated", "1.2.0", {"id": row_id, "total": "2"}),
        ("invoice.updated", "2.0.0", {"id": row_id, "money": {"total": "2"}}),
    ]
    assert len({event.id for event in sent.events}) == 4
    assert "money" in get_payload_schema("invoice.updated.v2")["required"]


def test_draft_of_second_major_keeps_its_version(sent, track):
    track(Invoice, "invoice", fields={"roles": "items__role"}, schema_version="2.0.0")
    Invoice.objects.create().items.create(role="payer")
    [event] = sent.events
    assert (event.schema_version, event.data["roles"]) == ("2.0.0", ["payer"])


def test_conflicting_versions_are_rejected(track):
    with pytest.raises(InvalidEvent, match=r"must look like 1\.0\.0"):
        track(Invoice, "invoice", schema_version="2")
    track(Invoice, "invoice")
    track(Invoice, "invoice")
    assert "different majors" in check_settings()[0].msg
    replace_invoice_mapping(track, schema_version="1.1.0")
    register(EventType("invoice", "created", description="Registered by the project."))
    track(Customer, "customer")
    assert "invoice.created is already registered as 1.0.0" in check_settings()[0].msg


def test_deleted_event_has_only_id_and_deleted_fields(sent, track):
    track(Customer, "user", fields={"email": "email"})
    fields = FIELDS | {"payer.email": "customer__email", "payer.id": "customer"}
    track(Invoice, "invoice", fields=fields, deleted_fields=["payer.id", "items"])
    with transaction.atomic():
        user = Customer.objects.create(email="ana@example.com")
        invoice = Invoice.objects.create(customer=user)
        invoice.items.create(amount=1)
    sent.clear()
    user_id = str(user.pk)
    user.delete()
    assert {event.key: event.data for event in sent.events} == {
        "user.deleted": {"id": user_id},
        "invoice.deleted": {
            "id": str(invoice.pk),
            "items": [{"amount": "1"}],
            "payer": {"id": user_id},
        },
    }


def test_payload_hook_edits_every_event_of_its_mapping(sent, track):
    def mask_email(payload):
        if payload.get("email") == "invalid":
            raise ValueError("no @ in the address")
        if "email" in payload:
            payload["email"] = payload["email"].partition("@")[2]

    track(Customer, "user", fields={"email": "email"}, payload_hook=mask_email)
    track(Customer, "holder", payload_hook=lambda payload: {"holder": payload["id"]})
    user = Customer.objects.create(email="ana@example.com")
    user_id = str(user.pk)
    assert [event.data for event in sent.events] == [
        {"id": user_id, "email": "example.com"},
        {"holder": user_id},
    ]
    Customer.objects.update(email="invalid")
    assert (len(sent.events), list_park_reasons()) == (2, ["hook"])


def test_transaction_runs_its_own_hook_before_the_global_hook(sent, track, configure):
    configure(STREAMING_PAYLOAD_HOOK=lambda payload: payload["hooks"].append("global"))
    track(
        Invoice,
        "transaction",
        fields=AS_TRANSACTION | {"operations": None},
        payload_hook=lambda payload: payload | {"hooks": ["own"]},
    )
    Invoice.objects.create()
    assert [event.data["hooks"] for event in sent.events] == [["own", "global"]]


def test_key_fingerprint_changes_only_with_its_key(track):
    original = replace_invoice_mapping(track, fields=FIELDS)
    identical = replace_invoice_mapping(track, fields=FIELDS)
    assert identical.key_fingerprints == original.key_fingerprints
    changes = {"note": "state", "items.role": "role", "payer": "customer__email"}
    changed = replace_invoice_mapping(track, fields=FIELDS | changes)
    shared = dict(original.key_fingerprints.items() & changed.key_fingerprints.items())
    assert sorted(shared) == ["id", "total"]
    assert changed.compared_keys == {"id", "total", "note", "items"}


def test_expression_description_is_equal_under_any_hash_seed():
    script = """if True:
        from django.db.models import Case, CharField, Q, Value, When
        from midaz_streaming.orm.expressions import describe_expression
        condition = Q(state__in={"a", "b", "c", "d"})
        print(describe_expression(Case(When(condition, then=Value("x")), output_field=CharField())))
    """
    first, second = (
        check_output([sys.executable, "-c", script], env={"PYTHONHASHSEED": seed}, text=True)
        for seed in "12"
    )
    assert first == second
    assert "(state__in,(a,b,c,d))" in first


def test_models_that_share_a_resource_have_alternative_schemas(track):
    track(Invoice, "document", fields={"total": "total"})
    track(Payment, "document", fields={"id": Value("payment"), "cents": "cents"})
    schemas = get_payload_schema("document.created")["anyOf"]
    assert [schema["required"] for schema in schemas] == [["id", "total"], ["id", "cents"]]
    assert "anyOf" not in json.dumps(get_payload_schema("document.deleted"))
