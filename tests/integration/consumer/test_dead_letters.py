"""Superseded dead letters, and the replay, discard and purge of `streaming_dlq`."""

import json
import time
from threading import Event
from uuid import uuid4

import pytest
from django.core.management import CommandError
from django.db import connections
from django.db.models import F

from midaz_streaming import DeadLetter
from midaz_streaming.consumer.dead_letters import DeadLetterResolver, get_dead_letters
from midaz_streaming.models import DeadLetterEvent, InboxMark
from midaz_streaming.testing import build_event, deliver
from tests.apps.shop.models import Effect
from tests.integration.consumer.conftest import run_local_consumer
from tests.support import parametrize_databases, run_command, run_concurrently

pytestmark = pytest.mark.slow
DAY_MS = 86_400_000


@pytest.fixture
def failing_ids(handler):
    """Register a handler that records each event, unless its id is in the returned set."""
    event_ids = set()

    @handler("*")
    def record_event(event):
        if event.id in event_ids:
            raise DeadLetter(f"can't store {event.data}")
        Effect.objects.create(name=f"- - {event.id}")

    return event_ids


def run_dlq(*arguments):
    """Return the state of each listed letter, by its event id."""
    letters = map(json.loads, run_command("streaming_dlq", "--json", *arguments).splitlines())
    return {letter["id"]: letter["state"] for letter in letters}


@pytest.mark.parametrize(
    ("database", "has_sequence"),
    [("postgresql", True), ("postgresql", False), ("sqlite", False), ("mariadb", True)],
    indirect=["database"],
)
def test_replay_skips_superseded_letter_unless_forced(local_service, failing_ids, has_sequence):
    service = local_service
    events = [
        ("customer.updated", "erased", "1", "a"),
        ("customer.updated", "first-edit", "2", "a"),
        ("customer.updated", "second-edit", "2", "a"),
        ("transaction.posted", "posted", "1", "a"),
        ("customer.emailed", "emailed", "1", "a"),
        ("customer.deleted", "deleted", "1", "a"),
        ("transaction.canceled", "canceled", "1", "a"),
        ("customer.deleted", "other-tenant", "2", "b"),
        ("item.deleted", "other-resource", "2", "a"),
    ]
    records = [
        service.build_record(
            key,
            event_id,
            subject=subject,
            tenantid=tenant,
            sequence=f"{index:019}" if has_sequence else None,
        )
        for index, (key, event_id, subject, tenant) in enumerate(events, 1)
    ]
    failing_ids |= {"erased", "first-edit", "second-edit", "posted", "emailed"}
    service.write_records(*records)
    run_local_consumer()
    assert run_dlq() == dict.fromkeys(failing_ids, "open") | {"erased": "superseded"}
    replayable_ids = failing_ids - {"erased"}
    failing_ids.clear()
    Effect.objects.all().delete()

    service.write_records(records[0])
    assert "Handled 0, ignored 1 repeats" in run_local_consumer()
    states = run_dlq("--replay", "all")
    assert states == dict.fromkeys(replayable_ids, "replayed") | {"erased": "superseded"}
    assert sorted(service.effects) == sorted(replayable_ids)
    assert "Skipped 1 letter that could" in run_command("streaming_dlq", "--replay", "all")
    assert run_dlq("--replay", "erased", "--force") == {"erased": "replayed"}
    assert service.effects[4:] == ["erased"]


def test_replay_rolls_back_if_later_event_commits_meanwhile(local_service, failing_ids, handler):
    service = local_service
    failing_ids.add("updated")
    service.write_records(service.build_record("customer.updated", "updated"))
    run_local_consumer()
    failing_ids.clear()
    deleted = build_event(
        "customer.deleted", id="deleted", subject="subject", source=service.ledger.source
    )
    handler("customer.updated")(lambda event: run_concurrently(lambda: deliver(deleted)) and None)
    assert run_dlq("--replay", "all") == {"updated": "superseded"}
    assert service.effects == ["deleted"]


@parametrize_databases("postgresql", "mariadb")
def test_replay_waits_for_uncommitted_later_event(local_service, failing_ids, handler):
    service, is_deleting = local_service, Event()
    failing_ids.add("created")
    service.write_records(service.build_record("customer.created", "created"))
    run_local_consumer()
    failing_ids.clear()

    @handler("customer.deleted")
    def delay_commit(event):
        is_deleting.set()
        time.sleep(2)

    def replay_letter():
        assert is_deleting.wait(30)
        return DeadLetterResolver().replay_letter(get_dead_letters().get())

    service.write_records(service.build_record("customer.deleted", "deleted"))
    _, is_replayed = run_concurrently(run_local_consumer, replay_letter)
    assert not is_replayed
    assert service.effects == ["deleted"]


def test_letter_without_inbox_history_is_unverified(local_service, failing_ids, configure):
    service = local_service
    service.kafka.create_topic(topic := f"{service.stream.topic}.dlq")
    # The headers that version 0.2.0 adds. It stores no row.
    failure_headers = {
        "source-topic": service.ledger.topic,
        "source-partition": "0",
        "source-offset": "7",
        "cause-kind": "handler",
        "error-class": "validation_error",
        "error-message": "RuntimeError: failed",
        "retry-count": "3",
        "first-failure-at": "2026-12-01T09:30:00.123456Z",
        "producer-id": service.group,
    }
    for key, event_id in (("customer.updated", "old"), ("transaction.posted", "posted")):
        record = service.build_record(key, event_id, subject=event_id)
        record["headers"] += [(f"x-lerian-dlq-{n}", value) for n, value in failure_headers.items()]
        service.write_records(record | {"topic": topic})
    assert run_dlq("--replay", "all") == {"old": "unverified", "posted": "replayed"}
    assert run_dlq("--replay", "old", "--force") == {"old": "replayed"}

    failing_ids.add("new")
    service.write_records(service.build_record("customer.updated", "new"))
    run_local_consumer()
    DeadLetterEvent.objects.update(first_failed_at=F("first_failed_at") - 31 * DAY_MS)
    letter = get_dead_letters().get(event_id="new")
    assert DeadLetterResolver().get_state(letter) == "open"
    configure(STREAMING_CONSUMER_INBOX_RETENTION_DAYS=30)
    assert DeadLetterResolver().get_state(letter) == "unverified"


@parametrize_databases("postgresql", "mysql")
def test_purge_erases_resolved_letter_and_keeps_open_ones(local_service, failing_ids):
    service = local_service
    secret = uuid4().hex
    payloads = {"earlier": {"n": 1}, "personal": {"email": secret}, "later": {"n": 2}}
    failing_ids.update(payloads)
    service.write_records(
        *(service.build_record("job.done", name, data) for name, data in payloads.items())
    )
    run_local_consumer()
    with pytest.raises(CommandError, match="1 unresolved letter can't be purged"):
        run_dlq("--purge", "personal")
    with pytest.raises(CommandError, match="No dead letter is named 'typo'"):
        run_dlq("--discard", "earlier", "typo")
    assert run_dlq("--discard", "0:1") == {"personal": "discarded"}
    assert secret in repr(service.dead_letters) and secret in dump_dead_letter_table()

    assert run_dlq("--purge", "all") == dict.fromkeys(payloads, "open") | {"personal": "discarded"}
    assert [(letter.id, letter.data) for letter in service.dead_letters] == [
        ("later", {"n": 2}),
        ("earlier", {"n": 1}),
    ]
    listing = run_command("streaming_dlq")
    assert len(listing.splitlines()) == 3 and "[discarded]  [purged]" in listing
    assert secret not in listing + repr(service.dead_letters) + dump_dead_letter_table()

    failing_ids.clear()
    assert run_dlq("--replay", "all", "--force")["personal"] == "discarded"
    assert "ignored 3 repeats" in run_local_consumer("--from-time=1h")
    assert service.effects == ["earlier", "later"]
    InboxMark.objects.all().delete()
    assert set(run_dlq("--purge", "all").values()) == {"handled", "discarded"}
    assert service.dead_letters == []


def dump_dead_letter_table():
    with connections["default"].cursor() as cursor:
        cursor.execute("SELECT * FROM midaz_streaming_deadletterevent")
        return repr(cursor.fetchall())
