"""The steps of docs/upgrading.md, in order, on data of every kind that 0.2.0 stored."""

import os
import re
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from standardwebhooks import Webhook

from midaz_streaming.hub.models import Delivery
from midaz_streaming.models import DeadLetterEvent, EntryKind, EventLogEntry, OutboxEvent
from testproject.ledger.models import Position, Transaction
from tests.integration.hub import conftest as hub_fixtures
from tests.integration.outbox import test_upgrade as upgrade_fixtures
from tests.manual import read_code
from tests.processes import ROOT, Processes
from tests.servers import wait_until

pytestmark = pytest.mark.slow
empty_database = upgrade_fixtures.empty_database
extract_release = upgrade_fixtures.extract_release
receiver = hub_fixtures.receiver

SETTINGS = """
from testproject.settings import *

INSTALLED_APPS += ["midaz_streaming.hub", "reports"]
STATIC_ROOT = "static"
"""
HANDLERS = """
from django.db.models import F

from midaz_streaming import DeadLetter, handler
from testproject.ledger.models import Position

@handler("*")
def count_event(event):
    if event.data.get("description") == "dead letter":
        raise DeadLetter("no such account")
    Position.objects.get_or_create(alias=event.id)
    Position.objects.filter(alias=event.id).update(total=F("total") + 1)
"""
# Each transaction's description names the state in which this script leaves its event.
RELEASED_SCRIPT = """
import os, signal
from types import SimpleNamespace

from django.contrib.auth.models import User
from django.core.management import call_command
from django.core.signals import request_started
from django.test import override_settings

import midaz_streaming
from midaz_streaming.admin import history
from midaz_streaming.backends import Backend
from midaz_streaming.hub.models import Delivery, Subscription
from midaz_streaming.models import OutboxEvent
from testproject.ledger.models import Holder

class UnreachableBackend(Backend):
    def send(self, event, done):
        done(ConnectionError("down"))

def fail_parked_payload(payload):
    if payload.get("description") == "parked":
        raise RuntimeError("broken")

assert midaz_streaming.__file__.startswith(os.environ["RELEASE_DIRECTORY"])
call_command("migrate", verbosity=0, skip_checks=True)
subscription = Subscription.objects.create(
    tenant_id="default", event_types=["transaction.posted"], endpoint=os.environ["WEBHOOK_URL"]
)
print(subscription.secret)

with tenant(""):
    services.post("@a", "@b", 1, description="discarded")
request = SimpleNamespace(user=User.objects.create(username="maria"))
history.discarding(request, OutboxEvent.objects.get())
OutboxEvent.objects.all().delete()

services.revert(services.post("@a", "@b", 2, fee=1, description="delivered").pk)
services.post("@a", "@b", 3, description="dead letter")
services.post("@a", "@b", 4, description="waiting delivery")
services.configure_balance("@c", "BRL", allow_sending=False)
Holder.objects.filter(pk=Holder.objects.create().pk).update(crm_id="new")
assert flush()
call_command("streaming_consume", "--idle-exit", "0.5")
call_command("streaming_hub", "--idle-exit", "0.5")
Delivery.objects.filter(delivered=False).update(due=0)  # Skips the retry delay.

override_settings(
    STREAMING_BACKEND=UnreachableBackend, STREAMING_PAYLOAD_HOOK=fail_parked_payload
).enable()
services.post("@a", "@b", 5, description="parked")
services.post("@a", "@b", 6, description="waiting")
request_started.send(None)
draft = Transaction.objects.create(status="APPROVED", amount=7, description="draft")
draft.operations.create(amount=7)
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def project_directory(tmp_path):
    """The test project with the hub, and with a handler that counts each event's effects."""
    (tmp_path / "manage.py").symlink_to(ROOT / "testproject" / "manage.py")
    (tmp_path / "project_settings.py").write_text(SETTINGS)
    (tmp_path / "reports").mkdir()
    (tmp_path / "reports" / "streaming.py").write_text(HANDLERS)
    return tmp_path


@pytest.fixture
def processes(empty_database, project_directory, stream):
    with Processes(
        DATABASE_URL=empty_database,
        DJANGO_SETTINGS_MODULE="project_settings",
        PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        PYTHONPATH=f"{ROOT}:{project_directory}",
        STREAMING_CONSUMER_APPS=stream.source,
        STREAMING_CONSUMER_GROUP=stream.source,
        STREAMING_HUB_ALLOW_PRIVATE_SINKS="true",
        **stream.settings,
    ) as started:
        yield started


@pytest.fixture
def run_block(processes, project_directory):
    """Runs a shell block in the project until a command fails, and returns its output."""

    def run_shell(block):
        result = subprocess.run(
            ["sh", "-e", "-c", block],
            cwd=project_directory,
            env=processes.env,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run_shell


def get_description(call):
    return call.event["data"]["description"]


def fail_waiting_delivery(call):
    status = 500 if get_description(call) == "waiting delivery" else 204
    return status, {}, b""


def read_effect_counts():
    return dict(Position.objects.values_list("alias", "total"))


def read_logged_ids():
    entries = EventLogEntry.objects.exclude(kind=EntryKind.DISCARDED)
    return {str(entry.event_id) for entry in entries}


@pytest.mark.parametrize("empty_database", ["postgresql"], indirect=True)
def test_documented_upgrade_loses_and_repeats_nothing(
    extract_release, project_directory, processes, run_block, kafka, stream, receiver
):
    key_block, check_block, migrate_block, afterwards_block = read_code("upgrading.md", "sh")
    release_directory = extract_release(upgrade_fixtures.FORMAT_2)
    receiver.responders["/events"] = fail_waiting_delivery
    output = processes.start_script(
        RELEASED_SCRIPT,
        PYTHONPATH=f"{release_directory}:{project_directory}",
        PYTHONSAFEPATH=1,
        RELEASE_DIRECTORY=release_directory,
        WEBHOOK_URL=f"{receiver.url}/events",
    ).wait_for_exit(-signal.SIGKILL)
    webhook = Webhook(re.search(r"whsec_\S+", output)[0])
    old_ids = {record.id for record in stream.read()}
    [dead_letter] = stream.read(".dlq")
    unsent_ids = set(map(str, OutboxEvent.objects.values_list("event_id", flat=True)))
    assert (len(old_ids), len(unsent_ids)) == (8, 3)
    assert read_effect_counts() == dict.fromkeys(old_ids - {dead_letter.id}, 1)
    assert Counter(Delivery.objects.values_list("delivered", flat=True)) == {True: 2, False: 1}
    receiver.responders.clear()
    receiver.calls.clear()

    # Before deploying, and migrate.
    processes.env["STREAMING_HUB_ENCRYPTION_KEYS"] = run_block(key_block).strip()
    run_block(check_block)
    for suffix in ("", ".dlq"):
        kafka.alter_topic_config(stream.topic + suffix, {"max.message.bytes": "1114112"})
    run_block(migrate_block)

    # Deploy. The parked event stays, and the log fills without a command.
    services = [
        processes.start_command(name)
        for name in ("streaming_relay", "streaming_consume", "streaming_hub")
    ]
    wait_until(lambda: OutboxEvent.objects.count() == 1 and old_ids <= read_logged_ids(), 60)
    assert OutboxEvent.objects.get().reason == "hook"

    # Afterwards. The audit and the status exit 0 only if they find no problem.
    output = run_block(afterwards_block)
    assert re.search(rf"{dead_letter.id} .*no such account.*\[open\]", output)
    assert "Unknown: 0" in output
    assert DeadLetterEvent.objects.get().event_id == dead_letter.id
    all_ids = old_ids | unsent_ids
    wait_until(lambda: len(read_effect_counts()) == len(all_ids) - 1)
    wait_until(lambda: Delivery.objects.filter(delivered=True).count() == 6)
    for service in services:
        service.stop()

    records = stream.read()
    assert sorted(record.id for record in records) == sorted(all_ids)
    assert not OutboxEvent.objects.exists()
    assert read_logged_ids() == all_ids
    discard = EventLogEntry.objects.get(kind=EntryKind.DISCARDED)
    discarded_row = Transaction.objects.get(description="discarded")
    assert (discard.subject, discard.actor) == (str(discarded_row.pk), "maria")
    operation_counts = {
        record.data["description"]: len(record.data["operations"])
        for record in records
        if record.id in unsent_ids
    }
    assert operation_counts == {"parked": 2, "waiting": 2, "draft": 1}

    calls = receiver.calls["/events"]
    assert sorted(map(get_description, calls)) == ["draft", "parked", "waiting", "waiting delivery"]
    for call in calls:
        assert webhook.verify(call.body, call.headers)["id"] in all_ids

    # The inbox records of both versions deduplicate a second read of the whole topic.
    processes.start_command(
        "streaming_consume", "--from-time", "2000-01-01", "--idle-exit", "0.5"
    ).wait_for_exit()
    assert read_effect_counts() == dict.fromkeys(all_ids - {dead_letter.id}, 1)
