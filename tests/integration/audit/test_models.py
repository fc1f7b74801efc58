"""Other kinds of model and mapping, mappings that change, and rows in several databases."""

import socket

import pytest
from django.core.management import CommandError, call_command
from django.db import connection, connections
from django.db.models import F, Q, Value
from django.db.models.functions import Concat
from django.utils import timezone

from midaz_streaming import flush, tenant
from midaz_streaming.contract.catalog import catalog
from midaz_streaming.mapping.declarations import declarations
from midaz_streaming.models import EventLogEntry
from testproject.ledger import services
from testproject.ledger.models import Holder, Transaction
from tests.apps.bank.models import TRANSFERS, Transfer
from tests.apps.shop.models import Company, Customer, Invoice, Item, Payment, Tag
from tests.conftest import require_programs, use_database
from tests.integration.audit.support import (
    delete_records,
    disable_streaming,
    list_findings,
    list_ids,
    read_repair_records,
    run_audit,
    simulate_upgrade,
    summarize_topic,
    write_by_sql,
)
from tests.integration.mapping import conftest as mapping_fixtures
from tests.servers import MariaDB
from tests.support import create_transaction, parametrize_databases, run_command, summarize_event

pytestmark = pytest.mark.slow
track = mapping_fixtures.track


def clear_declarations(resource):
    """Remove the declarations, as a deploy with another mapping does."""
    assert flush()
    declarations.clear()
    for key in [key for key in catalog if key.startswith(f"{resource}.")]:
        del catalog[key]


@parametrize_databases("postgresql", "sqlite", "mariadb")
def test_own_resource_is_compared_on_own_columns_and_lists(topic, track):
    fields = {
        "id": Concat(Value("invoice-"), "pk", output_field=Invoice._meta.get_field("note")),
        "sum.total": "total",
        "sum.double": F("total") * 2,
        "details": "details",
        "payer": "customer__email",
        "tags": "tags__name",
        "updatedAt": "updated_at",
    }
    track(Invoice, "invoice", fields=fields, facts={"overdue": Q(state="late")})
    customer, tag = Customer.objects.create(email="old@example.test"), Tag.objects.create(name="a")
    rows = unchanged, repriced, late, purged, tagged = [
        Invoice.objects.create(customer=customer, total="1.50", details={"b": [1.5], "a": None})
        for _ in range(5)
    ]
    assert flush()
    Customer.objects.update(email="new@example.test")
    unchanged.tags.add(Tag.objects.create(name="red"))
    tagged.tags.add(tag)
    unchanged.save(update_fields=["updated_at"])
    assert list_findings() == {}
    write_by_sql(repriced, total=2)
    write_by_sql(late, state="late")
    write_by_sql(purged)
    write_by_sql(tag, name="b")
    _, repriced, late, purged, tagged = (f"invoice-{row.pk}" for row in rows)
    assert list_findings("--repair") == {
        "missing": [late],
        "stale": sorted([repriced, tagged]),
        "orphan": [purged],
    }
    payloads = {record.summary: record.data for record in read_repair_records(topic)}
    assert len(payloads) == 4
    assert payloads["overdue", late]["id"] == late
    assert payloads["updated", repriced]["sum"] == {"total": "2", "double": "4"}
    assert payloads["updated", tagged]["tags"] == ["b"]
    assert payloads["deleted", purged] == {"id": purged}
    assert list_findings() == {}


def test_event_types_that_are_left_out_are_not_missing(topic, track):
    track(Invoice, "invoice", fields={"total": "total"}, facts={"updated": None, "deleted": None})
    changed, deleted = Invoice.objects.create(), Invoice.objects.create()
    Invoice.objects.filter(pk=changed.pk).update(total=5)
    deleted.delete()
    assert list_findings() == {}


def test_row_without_creation_time_is_found_missing(topic, track):
    track(Company, "company", fields={"email": "email", "register": "register"})
    published = Company.objects.create()
    with disable_streaming():
        unpublished = Company.objects.create()
        Company.objects.filter(pk=published.pk).update(email="new@example.test")
    assert list_findings("--repair") == {
        "stale": list_ids(published),
        "missing": list_ids(unpublished),
    }
    assert list_findings() == {}


def test_row_with_updated_but_no_created_is_missing(topic):
    with disable_streaming():
        holder = Holder.objects.create()
    Holder.objects.update(crm_id="new")
    assert list_findings("--repair") == {"missing": list_ids(holder)}
    assert summarize_topic(topic)[1:] == [
        summarize_event("updated", holder),
        summarize_event("created", holder),
    ]
    assert read_repair_records(topic)[0].data["externalId"] == "new"


def test_value_that_does_not_fit_payload_parks_its_repair(topic, configure):
    configure(STREAMING_AUDIT_EXCLUDE={"bank.Transfer": list_ids(topic.first)})
    configure(**TRANSFERS, STREAMING_TRANSACTION_FIELDS={"amount": "description"})
    with disable_streaming():
        for amount in ("lots", "5"):
            Transfer.objects.create(
                status="APPROVED", description=amount, created_at=timezone.now()
            )
    report = run_audit("--repair")
    assert (report["counts"]["missing"], report["published"], report["parked"]) == (2, 1, 1)


def test_soft_deleted_row_that_meets_a_condition_is_clean(topic, track, kafka):
    track(Invoice, "invoice", deleted=Q(note="void"), facts={"overdue": Q(state="late")})
    Invoice.objects.create()
    Invoice.objects.update(note="void")
    Invoice.objects.update(state="late")
    Invoice.objects.create(note="void", state="late")
    assert list_findings("--repair") == {}
    delete_records(kafka, topic, up_to=3)
    assert list_findings("--repair") == {}
    assert read_repair_records(topic) == []


def test_row_kept_by_trigger_is_clean_but_row_inserted_again_is_stale(topic, track):
    track(Customer, "customer", fields={"email": "email"})
    key = Customer.objects.create().pk
    with connection.cursor() as cursor:
        cursor.execute(
            "CREATE OR REPLACE FUNCTION archive_customer() RETURNS trigger LANGUAGE plpgsql AS $$ "
            "BEGIN UPDATE shop_customer SET archived = true WHERE id = OLD.id; RETURN NULL; END $$;"
            "CREATE TRIGGER archive BEFORE DELETE ON shop_customer "
            "FOR EACH ROW EXECUTE FUNCTION archive_customer()"
        )
        try:
            Customer.objects.all().delete()
            assert summarize_topic(topic)[-1] == ("deleted", str(key))
            assert list_findings("--repair") == {}
        finally:
            cursor.execute("DROP TRIGGER archive ON shop_customer")
    assert list_findings("--repair") == {"stale": [str(key)]}
    assert summarize_topic(topic)[-1] == ("created", str(key))


def test_changed_id_mapping_pairs_each_deleted_with_a_created(topic, track):
    track(Payment, "payment", fields={"state": "state"})
    with tenant("acme"):
        rows = [Payment.objects.create() for _ in range(5)]
    clear_declarations("payment")
    track(Payment, "payment", fields={"id": "reference", "state": "state"})
    run_audit("--repair")
    records = read_repair_records(topic)
    assert sorted(record.summary for record in records) == sorted(
        [
            *(("deleted", str(row.pk)) for row in rows),
            *(("created", str(row.reference)) for row in rows),
        ]
    )
    assert {record.key for record in records} == {b"acme"}
    assert list_findings() == {}


def test_changed_id_mapping_publishes_no_transaction_again(kafka_stream, configure):
    configure(**TRANSFERS)
    Transfer.objects.create(status="APPROVED", amount=1, description="new-id")
    assert flush()
    configure(STREAMING_TRANSACTION_FIELDS={"id": "description"})
    assert list_findings("--repair")["altered"] == ["new-id"]
    assert read_repair_records(kafka_stream) == []


@pytest.mark.parametrize("is_imported", [False, True])
def test_id_mapping_changed_from_another_column_publishes_no_transaction_again(
    kafka_stream, configure, is_imported
):
    configure(**TRANSFERS)
    configure(STREAMING_TRANSACTION_FIELDS={"id": "description"})
    row = Transfer.objects.create(status="APPROVED", amount=1, description="former-id")
    assert flush()
    if is_imported:
        simulate_upgrade()
    configure(STREAMING_TRANSACTION_FIELDS={})
    with pytest.raises(CommandError, match=r"such as 'former-id'.*STREAMING_AUDIT_EXCLUDE"):
        run_command("streaming_backfill", "--send")
    if not is_imported:
        report = run_audit("--repair")
        assert [item["id"] for item in report["ids"]["missing"]] == list_ids(row)
        assert "would book them twice" in report["notes"][0]
    assert read_repair_records(kafka_stream) == []


def test_orphan_withholds_missing_transactions_until_it_is_excluded(kafka_stream, configure):
    deleted = create_transaction()
    with disable_streaming():
        missing = create_transaction()
    write_by_sql(deleted)
    # The orphan's entry is outside the window of --since.
    EventLogEntry.objects.update(logged_at=F("logged_at") - 2 * 3_600_000)
    assert list_findings("--repair", "--since", "1h") == {"missing": list_ids(missing)}
    assert read_repair_records(kafka_stream) == []
    configure(STREAMING_AUDIT_EXCLUDE={"ledger.Transaction": list_ids(deleted)})
    assert run_audit("--repair")["published"] == 1


def test_orphan_older_than_missing_transactions_does_not_withhold_them(kafka_stream):
    deleted = create_transaction()
    with disable_streaming():
        create_transaction()
    write_by_sql(deleted)
    EventLogEntry.objects.update(logged_at=F("logged_at") - 48 * 3_600_000)
    assert run_audit("--repair")["published"] == 1


def test_changed_mapping_is_compared_on_shared_keys_and_refreshed(topic, track):
    track(Invoice, "invoice", fields={"total": "total", "note": "note", "state": "state"})
    outdated, stale = Invoice.objects.create(), Invoice.objects.create()
    Item.objects.create(invoice=outdated)
    clear_declarations("invoice")
    track(Invoice, "invoice", fields={"total": "total", "state": "note", "items": "items__role"})
    report = run_audit("--repair")
    assert (report["clean"], report["outdated"], report["published"]) == (True, 2, 0)
    write_by_sql(stale, total=2)
    assert list_findings("--repair") == {"stale": list_ids(stale)}
    assert "Sent 0." in run_command("streaming_backfill", "--send")
    for expected in ("Sent 1.", "Sent 0."):
        assert expected in run_command("streaming_backfill", "--send", "--refresh")
    record = read_repair_records(topic)[-1]
    assert (record.summary, record.data["items"]) == (
        summarize_event("updated", outdated),
        ["payer"],
    )
    assert run_audit()["outdated"] == 0


def test_newly_mapped_transaction_key_is_outdated_and_never_refreshed(kafka_stream, configure):
    configure(STREAMING_OPERATION_FIELDS={"accountAlias": None})
    _, increased = services.post("@a", "@b", 5), services.post("@a", "@b", 5)
    assert flush()
    configure(STREAMING_OPERATION_FIELDS={})
    write_by_sql(increased.operations.first(), amount=6)
    report = run_audit()
    assert (report["outdated"], report["counts"]["altered"]) == (1, 1)
    assert "Sent 0." in run_command("streaming_backfill", "--send", "--refresh")


def test_two_major_versions_are_audited_side_by_side(topic, track):
    track(Invoice, "invoice", fields={"total": "total"})
    old, purged = Invoice.objects.create(), Invoice.objects.create()
    assert flush()
    track(Invoice, "invoice", fields={"total": "state"}, schema_version="2.0.0")
    stale = Invoice.objects.create()
    report = run_audit()
    assert (report["clean"], report["outdated"]) == (True, 2)
    with disable_streaming():
        missing = Invoice.objects.create()
    write_by_sql(stale, state="paid")
    write_by_sql(purged)
    run_command("streaming_backfill", "--send", "--refresh")
    assert sorted(
        (*record.summary, record.headers["ce-schemaversion"][0])
        for record in read_repair_records(topic)
    ) == sorted(
        [
            *((*summarize_event("created", missing), major) for major in "12"),
            *((*summarize_event("deleted", purged), major) for major in "12"),
            *((*summarize_event("updated", row), "2") for row in (old, stale)),
        ]
    )
    report = run_audit()
    assert (report["clean"], report["outdated"]) == (True, 0)


@pytest.fixture
def second_database(topic, tmp_path):
    with use_database("second", f"sqlite:///{tmp_path}/second.sqlite3"):
        call_command("migrate", database="second", run_syncdb=True, verbosity=0)
        yield


def test_every_database_is_read(topic, second_database):
    published = Holder.objects.using("second").create()
    with disable_streaming():
        unpublished = Holder.objects.using("second").create()
    assert list_findings("--database", "default") == {}
    assert list_findings("--repair") == {"missing": list_ids(unpublished)}
    assert summarize_topic(topic)[1:] == [
        summarize_event("created", published),
        summarize_event("created", unpublished),
    ]


def test_rows_of_unreachable_database_are_no_orphans(topic, tmp_path):
    with use_database("second", f"sqlite:///{tmp_path}/second.sqlite3"):
        call_command("migrate", database="second", verbosity=0)
        published = Holder.objects.using("second").create()
        assert flush()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with use_database("second", f"postgres://nobody@127.0.0.1:{closed.getsockname()[1]}/none"):
            report = run_audit("--repair")
    assert [row["id"] for row in report["ids"]["unknown"]] == list_ids(published)
    assert (report["clean"], report["published"]) == (True, 0)
    assert "'second' did not answer" in report["notes"][0]


def test_two_databases_with_the_same_ids_are_told_apart(topic, second_database, configure):
    # The fixture's transaction becomes an orphan, which would withhold the Missing one.
    configure(**TRANSFERS, STREAMING_AUDIT_EXCLUDE={"bank.Transfer": list_ids(topic.first)})
    values = {"pk": 1, "status": "APPROVED", "created_at": timezone.now()}
    with tenant("a"):
        Transfer.objects.create(tenant="a", amount=1, **values)
    with disable_streaming():
        Transfer.objects.using("second").create(tenant="b", amount=2, **values)
    selection = "--resource", "transaction"
    assert list_findings(*selection)["missing"] == ["1"]
    assert list_findings(*selection, "--database", "second", "--tenant", "b") == {"missing": ["1"]}
    configure(STREAMING_TRANSACTION_FIELDS={"tenantId": "tenant"})
    assert run_audit(*selection, "--repair")["ids"]["missing"] == [
        {"resource": "transaction", "id": "1", "tenant": "b"}
    ]
    assert [(record.key, record.data["amount"]) for record in read_repair_records(topic)] == [
        (b"b", "2")
    ]


def test_rows_of_another_deployment_with_the_same_source_are_left_alone(
    kafka_stream, track, tmp_path
):
    track(Customer, "customer", fields={"email": "email"})
    with use_database("default", f"sqlite:///{tmp_path}/us.sqlite3"), tenant("us"):
        call_command("migrate", run_syncdb=True, verbosity=0)
        for key in range(1, 6):
            Customer.objects.create(pk=key, email="us@example.test")
        assert flush()
    with tenant("eu"):
        Customer.objects.create(pk=1, email="eu@example.test")
    for arguments in (["--tenant", "eu"], []):
        report = run_audit("--repair", *arguments)
        assert (report["clean"], report["foreign"]["events"]) == (True, 4)
    assert read_repair_records(kafka_stream) == []


def test_backfill_refuses_to_guess_the_tenant_of_old_rows(kafka_stream):
    with disable_streaming():
        Holder.objects.create()
    with tenant("acme"):
        Holder.objects.create()
    assert flush()
    with pytest.raises(CommandError, match="can't know the tenant"):
        run_command("streaming_backfill", "--send")
    assert "Sent 1." in run_command("streaming_backfill", "--send", "--tenant", "acme")
    assert [record.key for record in read_repair_records(kafka_stream)] == [b"acme"]


class ReadOnlyMariaDB(MariaDB):
    is_read_only = False

    def build_options(self):
        return [*super().build_options(), f"--innodb-read-only={int(self.is_read_only)}"]


def test_database_with_innodb_read_only_is_a_replica(topic):
    """An Aurora reader has `innodb_read_only` on, and `read_only` off."""
    with (
        require_programs(),
        ReadOnlyMariaDB() as server,
        use_database("reader", server.create("reader")),
    ):
        for app in ("midaz_streaming", "ledger"):
            call_command("migrate", app, database="reader", verbosity=0, skip_checks=True)
        with disable_streaming():
            Transaction.objects.get().save(using="reader")
        assert run_audit()["rows"] == 2
        connections["reader"].close()
        server.process.terminate()  # A read-only server can't recover from a crash.
        server.process.wait()
        server.is_read_only = True
        server.start()
        assert run_audit()["rows"] == 1
