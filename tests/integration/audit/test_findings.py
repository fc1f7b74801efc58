"""What the audit finds, and what a repair then publishes."""

import os
import pty
import subprocess
import sys
from contextlib import nullcontext
from decimal import Decimal
from io import StringIO
from uuid import UUID, uuid4

import pytest
from django.core import serializers
from django.core.management import CommandError, call_command
from django.db import connection, transaction
from django.db.models import F, Q
from django.test.utils import CaptureQueriesContext

from midaz_streaming import flush, publish, suppress, tenant
from midaz_streaming.models import EventLogEntry, OutboxEvent
from midaz_streaming.outbox.repository import OutboxRepository, load_record
from testproject.ledger import services
from testproject.ledger.models import Account, Holder, Transaction
from tests import wire
from tests.integration.audit.support import (
    copy_record,
    disable_streaming,
    list_findings,
    list_ids,
    read_repair_records,
    run_audit,
    summarize_topic,
    write_by_sql,
)
from tests.support import (
    create_transaction,
    on_all_databases,
    parametrize_databases,
    run_command,
    summarize_event,
)

pytestmark = pytest.mark.slow


@on_all_databases
def test_transactions_changed_by_sql_are_found_and_repaired(topic):
    unchanged = services.post("@a", "@b", 5)
    services.revert(unchanged.pk)
    services.commit(services.hold("@a", "@b", 6).pk)
    services.cancel(services.hold("@a", "@b", 7).pk)
    canceled, reapproved, reopened, increased, redirected, purged = (
        services.post("@a", "@b", Decimal("150.50")) for _ in range(6)
    )
    approved, rejected, pending = (create_transaction("PENDING") for _ in range(3))
    Transaction.objects.filter(pk=reapproved.pk).update(status="CANCELED")
    assert list_findings() == {}

    with disable_streaming():
        # The keys descend, so that a scan meets each reversal before its original.
        original = create_transaction(pk=UUID(int=3, version=4))
        reversal = create_transaction(pk=UUID(int=2, version=4), parent_transaction=original)
        last_reversal = create_transaction(pk=UUID(int=1, version=4), parent_transaction=reversal)
        purged_id = str(purged.pk)
        purged.delete()
    # An orphan that is older than every Missing transaction can't be one of them.
    EventLogEntry.objects.filter(subject=purged_id).update(logged_at=F("logged_at") - 172_800_000)
    write_by_sql(approved, status="APPROVED")
    write_by_sql(rejected, status="CANCELED")
    write_by_sql(canceled, status="CANCELED")
    write_by_sql(reapproved, status="APPROVED")
    write_by_sql(reopened, status="PENDING")
    write_by_sql(increased, amount=151)
    write_by_sql(redirected.operations.first(), account_alias="@thief")
    write_by_sql(pending, amount=9)
    write_by_sql(unchanged, description="Not compared")
    unrepairable = {
        "stale": list_ids(reopened),
        "altered": list_ids(increased, redirected),
        "orphan": [purged_id],
    }
    expected = unrepairable | {
        "missing": list_ids(original, reversal, last_reversal, approved, rejected),
        "stale": list_ids(canceled, reapproved, reopened),
    }
    with CaptureQueriesContext(connection) as queries:
        assert list_findings() == expected
    assert read_repair_records(topic) == []
    statements = [query["sql"].upper() for query in queries]
    assert all(text.lstrip().startswith(("SELECT", "SHOW")) for text in statements), statements
    assert not any(" FOR " in text or " LOCK " in text for text in statements)

    assert list_findings("--repair") == expected
    ordered = [
        summarize_event("posted", original),
        summarize_event("reverted", reversal),
        summarize_event("reverted", last_reversal),
    ]
    others = [summarize_event("posted", approved), summarize_event("committed", reapproved)]
    others += [summarize_event("canceled", rejected), summarize_event("canceled", canceled)]
    records = read_repair_records(topic)
    summaries = [record.summary for record in records]
    assert sorted(summaries) == sorted(ordered + others)
    assert [summary for summary in summaries if summary in ordered] == ordered
    payload = records[summaries.index(summarize_event("canceled", canceled))].data
    assert (payload["status"]["code"], payload["amount"]) == ("CANCELED", "150.5")
    assert len(payload["operations"]) == 2
    assert list_findings("--repair") == unrepairable
    assert len(read_repair_records(topic)) == 7


@parametrize_databases("postgresql", "sqlite", "mysql")
def test_entities_changed_by_sql_are_found_and_repaired(topic):
    with tenant("acme"):
        renamed, archived, restored, purged, unchanged = (
            Holder.objects.create(crm_id="a") for _ in range(5)
        )
    Holder.objects.filter(pk=restored.pk).update(archived=True)
    Holder.objects.filter(pk=unchanged.pk).update(crm_id="b")
    account = Account.objects.create(name="first", alias="@one")
    Account.objects.create().delete()
    assert list_findings() == {}

    with disable_streaming():
        unpublished = Account.objects.create(name="unpublished")
        Holder.objects.create(archived=True)
    write_by_sql(renamed, crm_id="z")
    write_by_sql(archived, archived=True)
    write_by_sql(restored, archived=False)
    write_by_sql(unchanged, name="Not published")
    write_by_sql(account, alias="@two")
    write_by_sql(purged)
    assert list_findings("--repair") == {
        "missing": list_ids(unpublished),
        "stale": list_ids(renamed, archived, restored, account),
        "orphan": list_ids(purged),
    }
    repairs = {record.summary: record for record in read_repair_records(topic)}
    assert sorted(repairs) == sorted(
        [
            *(summarize_event("created", row) for row in (unpublished, restored)),
            *(summarize_event("updated", row) for row in (renamed, account)),
            *(summarize_event("deleted", row) for row in (archived, purged)),
        ]
    )
    assert repairs[summarize_event("updated", renamed)].data["externalId"] == "z"
    assert repairs[summarize_event("deleted", archived)].data["deletionType"] == "soft"
    deletion = repairs[summarize_event("deleted", purged)]
    assert list(deletion.data) == ["id", "organizationId", "deletionType", "deletedAt"]
    assert (deletion.data["id"], deletion.data["deletionType"]) == (str(purged.pk), "hard")
    assert deletion.key == b"acme"
    assert list_findings() == {}


def test_rows_without_event_on_purpose_are_counted_and_not_repaired(topic, configure, tmp_path):
    create_transaction("CANCELED")
    holder = Holder.objects.create()
    with suppress():
        suppressed = create_transaction()
        Holder.objects.update(crm_id="suppressed")
    fixture = tmp_path / "holders.json"
    fixture.write_text(
        serializers.serialize("json", [holder]).replace(str(holder.pk), str(uuid4()))
    )
    run_command("loaddata", fixture)
    with tenant(""):
        create_transaction()
    assert flush()
    repository = OutboxRepository("default", topic.topic)
    repository.discard_record(load_record(OutboxEvent.objects.get()), "operator")

    report = run_audit("--repair")
    assert (report["clean"], report["published"], report["counts"]["unknown"]) == (True, 0, 0)
    assert report["withheld"] == {"suppressed": 3, "discarded": 1, "created_canceled": 1}
    assert "Sent 0." in run_command("streaming_backfill", "--send")
    assert "Sent 3." in run_command("streaming_backfill", "--send", "--include-suppressed")
    assert {record.summary for record in read_repair_records(topic)} == {
        summarize_event("posted", suppressed),
        summarize_event("updated", holder),
        summarize_event("created", Holder.objects.exclude(pk=holder.pk).get()),
    }
    assert run_audit()["withheld"] == {"suppressed": 0, "discarded": 1, "created_canceled": 1}


def test_two_payloads_under_one_id_are_named(topic):
    """A restore has brought a draft back, and it was sent again with fewer operations."""
    row = services.post("@a", "@b", 5)
    assert flush()
    record = topic.read()[-1]
    other_payload = record.value.replace(b'"@b"', b'"@c"')
    wire.write_records(topic.address, [copy_record(topic, record, other_payload)])
    report = run_audit("--repair")
    assert ([item["id"] for item in report["ids"]["altered"]], report["published"]) == (
        list_ids(row),
        0,
    )
    [note] = report["notes"]
    assert all(text in note for text in (record.id, "offset 1", "offset 2", "two different"))


def test_events_that_a_restore_removed_from_the_log_are_imported(topic):
    canceled, holder = services.post("@a", "@b", 5), Holder.objects.create(crm_id="old")
    assert flush()
    backup_ids = list(EventLogEntry.objects.values_list("pk", flat=True))
    Transaction.objects.filter(pk=canceled.pk).update(status="CANCELED")
    Holder.objects.update(crm_id="new")
    undone, undone_holder = create_transaction(), Holder.objects.create()
    assert flush()
    EventLogEntry.objects.exclude(pk__in=backup_ids).delete()
    write_by_sql(canceled, status="APPROVED")
    write_by_sql(holder, crm_id="old")
    write_by_sql(undone)
    write_by_sql(undone_holder)

    orphans = {"orphan": list_ids(undone, undone_holder)}
    assert list_findings("--repair") == orphans | {"stale": list_ids(canceled, holder)}
    assert sorted(record.summary for record in read_repair_records(topic)) == [
        summarize_event("committed", canceled),
        summarize_event("updated", holder),
    ]
    assert list_findings() == orphans


def test_transaction_id_that_is_reused_after_a_restore_is_altered(topic):
    undone, repeated = create_transaction(amount=10), create_transaction(amount=10)
    assert flush()
    EventLogEntry.objects.filter(subject__in=list_ids(undone, repeated)).delete()
    write_by_sql(undone)
    write_by_sql(repeated)
    reused = create_transaction(pk=undone.pk, amount=20)
    create_transaction(pk=repeated.pk, amount=10)
    assert flush()
    assert list_findings("--repair") == {"altered": list_ids(reused)}
    assert read_repair_records(topic) == []


def test_mass_deletion_needs_confirmation(topic):
    Holder.objects.bulk_create([Holder() for _ in range(101)])
    with disable_streaming():
        Holder.objects.all().delete()
        create_transaction()
    for arguments in (["streaming_audit", "--repair"], ["streaming_backfill", "--send"]):
        with pytest.raises(CommandError, match=r"101 of 101 rows.*--confirm-deletions"):
            run_command(*arguments)
    assert read_repair_records(topic) == []
    assert run_audit("--repair", "--confirm-deletions")["published"] == 102

    holders = Holder.objects.bulk_create([Holder() for _ in range(1010)])
    with disable_streaming():
        Holder.objects.filter(pk__in=[holder.pk for holder in holders[:101]]).delete()
    assert run_audit("--repair")["published"] == 101


def test_rows_with_one_subject_each_have_their_own_event(topic):
    topic.first.fees.create(amount=1)
    with disable_streaming():
        unpublished = topic.first.fees.create(amount=1)
    assert list_findings("--repair") == {"missing": list_ids(unpublished)}
    assert [record.summary for record in read_repair_records(topic)] == [
        summarize_event("applied", topic.first)
    ]
    assert list_findings() == {}


def test_status_that_midaz_lacks_contradicts_no_event(topic):
    Transaction.objects.update(status="SETTLED")
    assert list_findings() == {}


def test_late_duplicate_is_not_the_last_event(topic):
    Transaction.objects.update(status="CANCELED")
    assert flush()
    wire.write_records(topic.address, [copy_record(topic, topic.read()[0])])
    assert list_findings() == {}


def test_events_of_one_row_on_several_partitions_are_ordered(kafka, kafka_stream):
    kafka.create_topic(kafka_stream.topic, 8)
    for first_tenant, second_tenant in ("ab", "ba", "cd", "dc"):
        with tenant(first_tenant):
            row = create_transaction()
        assert flush()
        with tenant(second_tenant):
            Transaction.objects.filter(pk=row.pk).update(status="CANCELED")
    assert flush()
    assert len({record.partition for record in kafka_stream.read()}) > 1
    assert list_findings() == {}


def test_payload_hook_is_applied_before_comparing(kafka_stream, configure):
    def hide_aliases(payload):
        publish("balance.config_changed", {"id": "from the hook"})
        for operation in payload["operations"]:
            operation["accountAlias"] = "hidden"

    configure(STREAMING_PAYLOAD_HOOK=hide_aliases)
    _, increased = services.post("@a", "@b", 5), services.post("@a", "@b", 5)
    write_by_sql(increased.operations.first(), amount=6)
    summaries = summarize_topic(kafka_stream)
    assert list_findings() == {"altered": list_ids(increased)}
    assert summarize_topic(kafka_stream) == summaries


def test_excluded_rows_are_neither_found_nor_backfilled(topic, configure):
    purged = create_transaction()
    with disable_streaming():
        create_transaction(route="import")
        excluded, missing = create_transaction(), create_transaction()
    write_by_sql(purged)
    exclusions = [Q(route="import"), f" {excluded.pk} ", purged.pk]
    configure(STREAMING_AUDIT_EXCLUDE={"ledger.Transaction": exclusions})
    assert list_findings() == {"missing": list_ids(missing)}
    assert "Sent 1." in run_command("streaming_backfill", "--send")
    for invalid_value, message in (
        ({"ledger.Transaction": Q(rout="import")}, "rout"),
        ({"ledger.Operation": Q()}, "not tracked"),
        ({"transaction": Q()}, "app_label.ModelName"),
    ):
        configure(STREAMING_AUDIT_EXCLUDE=invalid_value)
        with pytest.raises(CommandError, match=message):
            run_audit()


def test_repair_of_row_with_unknown_tenant_is_parked(topic):
    with tenant("acme"):
        create_transaction()
    with disable_streaming():
        unpublished = create_transaction()
    report = run_audit("--repair")
    assert (report["published"], report["parked"]) == (0, 1)
    assert OutboxEvent.objects.get().reason == "tenant"
    assert run_audit("--repair")["left_out"] == {"parked": 1, "busy": 0}
    run_command("streaming_requeue", "--tenant", "acme")
    assert [(record.summary, record.key) for record in read_repair_records(topic)] == [
        (summarize_event("posted", unpublished), b"acme")
    ]
    assert list_findings() == {}


def test_text_output_names_first_ids_and_no_payload(topic):
    with disable_streaming():
        rows = [create_transaction(description="A secret") for _ in range(12)]
    output = StringIO()
    with pytest.raises(CommandError, match="differ"):
        call_command("streaming_audit", stdout=output)
    text = output.getvalue()
    assert "Compared 13 rows with 1 event." in text
    assert "Missing: 12" in text
    assert "and 2 more" in text
    assert sum(str(row.pk) in text for row in rows) == 10
    assert "secret" not in text


def test_progress_is_shown_only_on_a_terminal(topic, processes):
    assert "Read " not in processes.start_command("streaming_audit").wait_for_exit()
    controller, terminal = pty.openpty()
    arguments = [sys.executable, "-m", "django", "streaming_audit"]
    subprocess.run(
        arguments, env=processes.env, stderr=terminal, stdout=subprocess.PIPE, check=True
    )
    assert b"\rRead " in os.read(controller, 10_000)
    os.close(controller)
    os.close(terminal)


def test_invalid_arguments_are_refused(topic):
    for arguments, message in (
        (["--since", "yesterday"], "write it as 2027-01-31"),
        (["--since", "2999-01-01"], "in the future"),
        (["--resource", "acount"], "Tracked: account"),
        (["--database", "nowhere"], "no alias 'nowhere'"),
    ):
        with pytest.raises(CommandError, match=message):
            run_audit(*arguments)


@parametrize_databases("postgresql", "sqlite")
def test_suppressed_and_published_writes_of_one_commit_keep_their_order(topic):
    for is_first_suppressed in [True, False] * 10:
        with transaction.atomic():
            with suppress() if is_first_suppressed else nullcontext():
                row = create_transaction()
            with nullcontext() if is_first_suppressed else suppress():
                Transaction.objects.filter(pk=row.pk).update(status="CANCELED")
    assert list_findings() == {}
