"""Start-up accepts only the models and mappings that can be captured exactly."""

from uuid import uuid4

import pytest
from django.contrib.contenttypes.fields import GenericRelation
from django.db import connections, models, transaction
from django.db.models import Case, Count, F, Q, Value, When

from midaz_streaming.checks import check_databases, check_settings, find_startup_errors
from tests.apps.shop.models import Invoice
from tests.conftest import use_database
from tests.support import parametrize_databases
from tests.writes import execute_sql, on_each_vendor


def get_only_error(errors, number):
    [error] = errors
    assert error.id == f"midaz_streaming.E{number:03}"
    return error.msg


@on_each_vendor
def test_generic_relation_excludes_rows_of_other_models(sent, model_factory, create_model, track):
    note = model_factory.define_generic_model(
        "Note", models.CharField(max_length=40), text=models.CharField(max_length=20)
    )
    bill, patient = (
        create_model(name, notes=GenericRelation(note)) for name in ("Bill", "Patient")
    )
    uuid_key = models.UUIDField(primary_key=True, default=uuid4)
    visit = create_model("Visit", id=uuid_key, notes=GenericRelation(note))
    track(bill, "bill", fields={"notes": "notes__text", "noteCount": Count("notes")})
    track(patient, "patient", fields={"notes": "notes__text"})
    track(visit, "visit", fields={"notes": "notes__text"})
    with transaction.atomic():
        for row in (
            bill.objects.create(pk=1),
            patient.objects.create(pk=1),
            visit.objects.create(),
        ):
            row.notes.create(text=f"of the {row._meta.model_name}")
    assert [(event.key, event.data["notes"]) for event in sent.events] == [
        ("bill.created", ["of the bill"]),
        ("patient.created", ["of the patient"]),
        ("visit.created", ["of the visit"]),
    ]
    assert sent.events[0].data["noteCount"] == 1


@parametrize_databases("sqlite")
def test_operation_filter_without_sql_on_database_fails_startup(sent, configure):
    configure(STREAMING_OPERATION_FILTER=Q(transaction__metadata__contains={"a": 1}))
    message = get_only_error(find_startup_errors(), 5)
    assert "STREAMING_OPERATION_FILTER does not work on the database 'default': contains" in message


HAS_DETAILS = Q(details__contains={"po": 7})


@pytest.mark.parametrize(
    ("options", "option_name"),
    [
        ({"deleted": HAS_DETAILS}, "deleted"),
        ({"facts": {"ordered": HAS_DETAILS}}, "facts['ordered']"),
        ({"fields": {"ordered": Case(When(HAS_DETAILS, then=1))}}, "fields['ordered']"),
    ],
)
def test_mapping_is_compiled_for_every_database(sent, track, tmp_path, options, option_name):
    track(Invoice, "invoice", **options)
    assert find_startup_errors() == []
    with use_database("archive", f"sqlite:///{tmp_path}/archive.sqlite3"):
        message = get_only_error(find_startup_errors(), 5)
    assert f"'s {option_name} does not work on the database 'archive'" in message
    assert list(tmp_path.iterdir()) == []  # It did not connect.


def test_unsupported_vendor_fails_startup(sent, monkeypatch):
    monkeypatch.setattr(connections["default"], "vendor", "cockroachdb")
    message = get_only_error(find_startup_errors(), 12)
    assert "on the database 'default', whose vendor 'cockroachdb' is not supported" in message


def test_multiple_inheritance_fails_check(model_factory, track):
    left = model_factory.define_model("Left", left_id=models.AutoField(primary_key=True))
    other = model_factory.define_model("Other", other_id=models.AutoField(primary_key=True))
    track(model_factory.define_model("Both", left, other), "both")
    message = get_only_error(check_settings(), 11)
    assert "bank.Both.other_ptr links to a parent model" in message
    assert "Track the parent models instead" in message


def test_parents_of_multiple_inheritance_can_be_tracked(sent, model_factory, track):
    left = model_factory.define_model(
        "Left", left_id=models.AutoField(primary_key=True), a=models.IntegerField(default=0)
    )
    other = model_factory.define_model(
        "Other", other_id=models.AutoField(primary_key=True), b=models.IntegerField(default=0)
    )
    both = model_factory.define_model("Both", left, other)
    model_factory.create_tables()
    other.objects.create()  # The parents' keys now differ.
    track(left, "left", fields={"value": "a"})
    track(other, "other", fields={"value": "b"})
    row = both.objects.create()
    row.a = row.b = 1
    row.save()
    assert both.objects.update(a=2, b=2) == 1
    both.objects.all().delete()
    for resource, row_id in (("left", "1"), ("other", "2")):
        assert [
            (event.key.removeprefix(f"{resource}."), event.subject, event.data.get("value"))
            for event in sent.events
            if event.key.startswith(resource)
        ] == [
            ("created", row_id, 0),
            ("updated", row_id, 1),
            ("updated", row_id, 2),
            ("deleted", row_id, None),
        ]


def test_generated_primary_key_fails_check(model_factory, track):
    key = models.GeneratedField(
        expression=F("number") + Value(1),
        output_field=models.IntegerField(),
        db_persist=True,
        primary_key=True,
    )
    track(model_factory.define_model("Ticket", number=models.IntegerField(), code=key), "ticket")
    assert "bank.Ticket.code is a generated primary key" in get_only_error(check_settings(), 11)


def test_composite_key_is_accepted_only_in_list_without_updates(model_factory, track):
    order = model_factory.define_model("Order")
    line = model_factory.define_model(
        "OrderLine",
        pk=models.CompositePrimaryKey("order", "number"),
        order=models.ForeignKey(order, models.CASCADE, related_name="lines"),
        number=models.IntegerField(),
    )
    track(order, "snapshot", fields={"lines": "lines"}, facts={"updated": None})
    assert check_settings() == []
    track(order, "purchase", fields={"lines": "lines"})
    assert 'set facts={"updated": None}' in get_only_error(check_settings(), 11)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("midaz_streaming.mapping.declarations.declarations", [])
        track(line, "line")
        assert "bank.OrderLine has a composite primary key" in get_only_error(check_settings(), 11)


@parametrize_databases("postgresql", "mariadb")
def test_undeclared_on_delete_rule_fails_database_check(sent, create_model, track):
    bank = create_model("Bank")
    branch = create_model(
        "Branch", bank=models.ForeignKey(bank, models.DO_NOTHING, db_constraint=False)
    )
    till = create_model("Till", branch=models.ForeignKey(branch, models.DB_CASCADE))
    track(till, "till")
    assert check_databases(["default"]) == []
    execute_sql(
        "ALTER TABLE temporary_branch ADD CONSTRAINT manual_cascade FOREIGN KEY (bank_id) "
        "REFERENCES temporary_bank (id) ON DELETE CASCADE"
    )
    message = get_only_error(check_databases(["default"]), 13)
    assert "manual_cascade on 'default' has ON DELETE CASCADE, which bank.Branch.bank" in message
    assert "on_delete=models.DB_CASCADE" in message


def test_list_follows_ordering_expression_and_its_changes(sent, model_factory, track):
    order = model_factory.define_model("Order")
    line = model_factory.define_model(
        "OrderLine",
        meta={"ordering": [F("position").desc(nulls_last=True), "-order"]},
        order=models.ForeignKey(order, models.CASCADE, related_name="lines"),
        position=models.IntegerField(null=True),
        sku=models.CharField(max_length=9),
    )
    model_factory.create_tables()
    track(order, "purchase", fields={"items.skus": "lines__sku"})
    with transaction.atomic():
        row = order.objects.create()
        row.lines.create(sku="a")
        row.lines.create(sku="b", position=1)
    line.objects.filter(sku="a").update(position=2)
    assert [event.data["items"] for event in sent.events] == [
        {"skus": ["b", "a"]},
        {"skus": ["a", "b"]},
    ]


def test_status_of_unknown_column_type_needs_no_serializer(sent, create_model, track):
    class NameField(models.Field):
        def db_type(self, connection):
            return "name"

    model = create_model("Entry", status=NameField())
    fields = dict.fromkeys(["parentTransactionId", "amount", "assetCode", "operations"])
    track(model, "transaction", fields=fields, statuses={"booked": "APPROVED"})
    model.objects.create(status="booked")
    assert sent.names == ["posted"]
