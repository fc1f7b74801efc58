"""`streaming_status`, the health view and `streaming_tail`."""

import json
import socket
import time
from decimal import Decimal

import pytest
from confluent_kafka.admin import AclOperation, ResourceType
from django.core.management import CommandError
from django.db.models import F

from midaz_streaming import flush, tenant
from midaz_streaming.models import OutboxEvent
from midaz_streaming.ops.extensions import StatusExtension, status_extensions
from midaz_streaming.ops.problems import Problem
from midaz_streaming.ops.status import build_status_report
from testproject.ledger import services
from tests import wire
from tests.servers import wait_until
from tests.support import create_transaction, on_all_databases, parametrize_databases, run_command

pytestmark = pytest.mark.slow


def list_problems():
    return [f"{item['problem']} {item['remedy']}" for item in build_status_report()["problems"]]


@on_all_databases
def test_status_of_healthy_service_has_no_problem_or_secret(
    kafka_stream, kafka, configure, monkeypatch
):
    monkeypatch.setenv("STREAMING_CLIENT_ID", "from-env")
    configure(
        **kafka.build_secure_settings(), STREAMING_KAFKA_OPTIONS={"ssl.key.password": "hunter2"}
    )
    configure(
        STREAMING_CONSUMER_GROUP=kafka_stream.source, STREAMING_CONSUMER_APPS=kafka_stream.source
    )
    create_transaction(), create_transaction()
    assert flush()
    text, report = (
        run_command("streaming_status"),
        json.loads(run_command("streaming_status", "--json")),
    )
    assert "Nothing needs attention" in text
    assert "STREAMING_CLIENT_ID = from-env  (environment)" in text
    assert "hunter2" not in text + str(report) and "ecret-of" not in text + str(report)
    assert (
        report["broker"],
        report["topics"][kafka_stream.topic],
        report["lag"][kafka_stream.source],
    ) == (
        "reachable and logged in",
        1,
        2,
    )
    assert report["settings"]["STREAMING_OUTBOX"] == {"value": "True", "from": "default"}


def test_status_reports_invalid_setting(kafka_stream, configure):
    configure(STREAMING_BROKERS="")
    [problem] = list_problems()
    assert "E002" in problem


def test_status_reports_extension_problems_and_masks_its_keys(sent, configure, monkeypatch):
    key = "hunter2" + "A" * 36 + "="
    configure(STREAMING_HUB_ENCRYPTION_KEYS=[key])
    extension = StatusExtension(lambda: "group", lambda: [Problem("Cause.", "Remedy.")])
    monkeypatch.setitem(status_extensions, "example", extension)
    report = build_status_report()
    assert report["problems"] == [{"problem": "Cause.", "remedy": "Remedy."}]
    assert report["settings"]["STREAMING_HUB_ENCRYPTION_KEYS"]["value"] == "***"


def test_status_answers_in_time_when_broker_and_database_hang(processes):
    with socket.create_server(("127.0.0.1", 0)) as unresponsive:
        address, started = f"127.0.0.1:{unresponsive.getsockname()[1]}", time.monotonic()
        output = processes.start_command(
            "streaming_status",
            STREAMING_BROKERS=address,
            DATABASE_URL=f"postgres://app@{address}/db",
        ).wait_for_exit(1)
    assert time.monotonic() - started < 10
    assert (
        "The broker did not answer" in output and "The database 'default' did not answer" in output
    )


def test_status_reports_unapplied_migration(processes, tmp_path):
    output = processes.start_command(
        "streaming_status", DATABASE_URL=f"sqlite:///{tmp_path}/empty.sqlite3"
    ).wait_for_exit(1)
    assert "Run manage.py migrate" in output


@on_all_databases
def test_parked_and_late_events_fail_status_and_health_view(sent, client, configure):
    assert client.get("/health/streaming").json() == {
        "status": "ok",
        "backlog": 0,
        "oldestAgeSeconds": 0,
        "parked": 0,
    }
    with tenant(""):
        row = create_transaction()
    create_transaction(parent_transaction=row)
    sent.wait()
    OutboxEvent.objects.update(created=F("created") - 90_000)
    parked, late = list_problems()
    assert "streaming_requeue --reason tenant" in parked and "waited for 9" in late
    with pytest.raises(CommandError, match="Problems found: 2"):
        run_command("streaming_status")
    response = client.get("/health/streaming")
    assert (response.status_code, response.json()["backlog"], response.json()["parked"]) == (
        503,
        1,
        1,
    )
    unsent = json.loads(run_command("streaming_status", "--transaction", str(row.pk)))["unsent"]
    assert [event["reason"] for event in unsent] == ["tenant", ""]
    configure(STREAMING_ENABLED=False)
    response = client.get("/health/streaming")
    assert (response.status_code, response.json()["parked"]) == (503, 1)


@parametrize_databases("sqlite")
def test_status_previews_payload_while_streaming_is_off(database):
    row = services.post("@a", "@b", Decimal("10.50"))
    report = json.loads(run_command("streaming_status", "--transaction", f" {str(row.pk).upper()}"))
    assert (report["fact"], report["payload"]["amount"], len(report["payload"]["operations"])) == (
        "transaction.posted",
        "10.5",
        2,
    )
    with pytest.raises(CommandError, match="has the id 'nope'"):
        run_command("streaming_status", "--transaction", "nope")


def test_documented_acls_allow_publishing_consuming_and_status(processes, stream, kafka):
    operations = ("WRITE", "CREATE", "READ", "DESCRIBE_CONFIGS")
    kafka.grant_permissions(stream.topic, *(AclOperation[name] for name in operations))
    kafka.grant_permissions(stream.source, AclOperation.READ, resource_type=ResourceType.GROUP)
    processes.env |= kafka.build_secure_settings("limited") | {
        "STREAMING_CONSUMER_GROUP": stream.source,
        "STREAMING_CONSUMER_APPS": stream.source,
    }
    processes.start_script("services.post('@a', '@b', 1)").wait_for_exit()
    wire.write_records(kafka.address, [wire.build_midaz_record(stream.source, "a.b", "")])
    assert (
        "dead-lettered 1"
        in processes.start_command("streaming_consume", "--idle-exit", "0.5").wait_for_exit()
    )
    assert "codec" in processes.start_command("streaming_dlq").wait_for_exit()
    assert (
        f"Lag of {stream.source}: 0" in processes.start_command("streaming_status").wait_for_exit()
    )


def test_tail_filters_escapes_and_follows_without_joining_group(processes, stream, kafka):
    kafka.create_topic(stream.topic, 2)

    def build_record(key, name, data=None, **changes):
        return wire.build_midaz_record(stream.source, key, name, data, **changes)

    unprintable = {"amount": "1\x1b[2J\x9b\u202e\x7f\U000e0001", "assetCode": "BRL"}
    records = [
        build_record("transaction.posted", "e1", unprintable, subject="s1"),
        build_record("fee_charge.applied", "e2", tenantid="acme"),
    ]
    wire.write_records(kafka.address, [*records, build_record("a.b", "e3", time="\x1b")])

    def run_tail(*arguments):
        return processes.start_command("streaming_tail", "--no-follow", *arguments).wait_for_exit()

    output = run_tail()
    assert "id=e1" in output and "id=e2" in output and "Malformed" in output
    assert output.replace("\n", "").isprintable()
    for arguments, expected in (
        (["--key", "Transaction.*,"], "e1"),
        (["--subject", "s1"], "e1"),
        (["--tenant", "acme"], "e2"),
    ):
        [line] = [
            line for line in run_tail("--json", *arguments).splitlines() if line.startswith("{")
        ]
        assert line.isprintable()
        assert (json.loads(line)["id"], json.loads(line)["data"]) == (
            expected,
            unprintable if expected == "e1" else {},
        )
    following = processes.start_command("streaming_tail")
    wait_until(
        lambda: (
            wire.write_records(kafka.address, [build_record("a.b", "new")])
            or "id=new" in following.output
        ),
        pause=0.3,
    )
    assert "id=e1" not in following.stop()
    admin = kafka.create_admin_client()
    assert not [
        group for group in admin.list_consumer_groups().result().valid if "browse" in group.group_id
    ]
