"""Services that share a database, a source that is renamed, and which process polls."""

import socket

import pytest
from django.core.management import CommandError
from django.db import transaction

from midaz_streaming import flush, tenant
from midaz_streaming.outbox import process
from tests.integration.outbox.backends import FailingBackend, UnresponsiveBackend
from tests.integration.outbox.support import (
    build_ledger_environment,
    get_order_numbers,
    keep_events_unsent,
    on_each_database,
    outbox,
    publish_orders,
    read_status_report,
)
from tests.recorder import RecordingBackend
from tests.servers import wait_until
from tests.support import create_transaction, run_command


def get_lease_holder():
    return read_status_report()["outbox"]["default"]["sweeper"]


def get_other_sources():
    return read_status_report()["outbox"]["default"]["other_sources"]


@pytest.mark.slow
@on_each_database
def test_services_sharing_database_send_only_their_own_events(sent, processes, stream):
    with keep_events_unsent(STREAMING_CLOUDEVENTS_SOURCE=stream.source):
        publish_orders(range(5))
    with keep_events_unsent():
        publish_orders(range(5, 10))
    run_command("streaming_relay", "--once")
    assert (sorted(get_order_numbers(sent.events)), outbox.count()) == ([5, 6, 7, 8, 9], 5)
    relay = processes.start_command("streaming_relay")
    wait_until(lambda: not outbox.exists())
    publish_orders(range(10, 510))  # A commit this large is left to a poller.
    wait_until(lambda: not outbox.exists())
    relay.stop()
    assert sorted(get_order_numbers(sent.events)) == list(range(5, 510))
    assert sorted(get_order_numbers(stream.read())) == [0, 1, 2, 3, 4]


@on_each_database
@pytest.mark.parametrize("other_tenant", ["acme", ""], ids=["waiting", "parked"])
def test_event_of_other_source_blocks_no_event_with_its_subject(sent, other_tenant):
    with keep_events_unsent(STREAMING_CLOUDEVENTS_SOURCE="lender"), tenant(other_tenant):
        publish_orders([0], subject=lambda _: "shared")
    with keep_events_unsent(), tenant("acme"):
        publish_orders([1], subject=lambda _: "shared")
    with tenant("acme"):
        publish_orders([2], subject=lambda _: "shared")
    wait_until(lambda: outbox.count() <= 1)
    assert get_order_numbers(sent.events) == [1, 2]


@on_each_database
def test_rows_of_renamed_source_are_reported_and_relayed(sent):
    with keep_events_unsent(STREAMING_CLOUDEVENTS_SOURCE="old-name"):
        publish_orders(range(3), subject=lambda _: "one")
    run_command("streaming_relay", "--once")
    assert (sent.events, get_other_sources()) == ([], {"old-name": 3})
    [problem] = read_status_report()["problems"]
    assert "streaming_relay --source old-name" in problem["remedy"]
    run_command("streaming_relay", "--once", "--source", "old-name")
    assert [(event.source, event.topic, event.data["n"]) for event in sent.events] == [
        ("old-name", "lerian.streaming.old-name", number) for number in range(3)
    ]
    assert (get_other_sources(), read_status_report()["problems"]) == ({}, [])


@pytest.mark.slow
def test_status_ignores_source_that_another_service_polls(database, sent, bare_processes):
    with keep_events_unsent(STREAMING_CLOUDEVENTS_SOURCE="lender"):
        publish_orders(range(3))
    environment = build_ledger_environment(database, UnresponsiveBackend) | {
        "STREAMING_CLOUDEVENTS_SOURCE": "lender"
    }
    relay = bare_processes.start_command("streaming_relay", **environment)
    wait_until(lambda: "Sending" in relay.output)
    assert (get_other_sources(), read_status_report()["problems"]) == ({}, [])
    relay.stop()
    assert get_other_sources() == {"lender": 3}


@pytest.mark.slow
def test_rows_for_missing_topic_delay_no_others(kafka_stream, kafka):
    kafka.create_topic(kafka_stream.topic)
    with keep_events_unsent(STREAMING_CLOUDEVENTS_SOURCE=f"{kafka_stream.source}-gone"):
        publish_orders(range(5000))
    with keep_events_unsent():
        publish_orders(range(10))
    outbox.update(attempts=0)
    run_command("streaming_relay", "--once", "--timeout", "5")
    assert sorted(get_order_numbers(kafka_stream.read())) == list(range(10))
    assert (outbox.count(), outbox.filter(attempts__gt=0).count()) == (5000, 0)


@pytest.mark.slow
@on_each_database
def test_status_names_lease_holder(database, sent, bare_processes):
    assert get_lease_holder() is None
    relay = bare_processes.start_command(
        "streaming_relay", **build_ledger_environment(database, RecordingBackend)
    )
    holder = wait_until(get_lease_holder)
    assert holder.startswith(f"{socket.gethostname()}:{relay.pid}:")
    assert f"{socket.gethostname()}:{relay.pid}" in run_command("streaming_status")
    publish_orders([1])
    assert (get_order_numbers(sent.events), get_lease_holder()) == ([1], holder)
    process.close_relays(1)
    assert get_lease_holder() == holder
    relay.stop()
    assert get_lease_holder() is None


def test_relay_rejects_invalid_source(sent):
    with pytest.raises(CommandError, match="Old Name") as refusal:
        run_command("streaming_relay", "--once", "--source", "Old Name")
    assert "unrecognized" not in str(refusal.value)


def test_requeue_rejects_all_option(sent):
    with pytest.raises(CommandError, match="unrecognized arguments: --all"):
        run_command("streaming_requeue", "--all")


@pytest.mark.slow
def test_poller_that_cannot_deliver_releases_lease(database, sent, bare_processes):
    with keep_events_unsent():
        publish_orders(range(3))
    bare_processes.start_command(
        "streaming_relay", **build_ledger_environment(database, FailingBackend)
    )
    wait_until(lambda: get_lease_holder() and outbox.filter(attempts__gt=1).exists())
    publish_orders([3])
    wait_until(lambda: not outbox.exists(), 45)
    assert sorted(get_order_numbers(sent.events)) == [0, 1, 2, 3]


@pytest.mark.slow
def test_slow_on_commit_callback_causes_no_duplicate(kafka_stream, processes):
    processes.start_command("streaming_relay")
    with transaction.atomic():
        transaction.on_commit(lambda: kafka_stream.wait_for(1))
        create_transaction()
    assert flush()
    assert len(kafka_stream.read()) == 1
