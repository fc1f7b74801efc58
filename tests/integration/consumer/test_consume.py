"""`streaming_consume` and `streaming_dlq` as real processes, on handwritten records."""

import json
import os
import signal
import time
from collections import Counter
from datetime import datetime

import pytest
from django.db import connection

from tests import wire
from tests.apps.shop.models import Effect
from tests.integration.consumer.conftest import get_health_status
from tests.servers import find_free_port, wait_until
from tests.support import parametrize_databases

pytestmark = pytest.mark.slow
PRINTING_HANDLER = """
    from midaz_streaming import handler
    handler("job.*")(lambda event: print("working"))
"""
SHORT_HEALTH_TIMEOUT = """
    from midaz_streaming.consumer import runner
    runner.MAX_DATABASE_PAUSE_SECONDS = 2
"""


def get_failure_headers(letter):
    return {
        name.removeprefix("x-lerian-dlq-"): value
        for name, value in letter.headers.items()
        if name.startswith("x-lerian-dlq-")
    }


@parametrize_databases("postgresql", "sqlite", "mariadb", "pgbouncer", "mysql")
@pytest.mark.parametrize("key", ["job.done", "bulk.item"])
def test_each_group_handles_duplicate_event_once(service, key):
    service.create_topics()
    first = service.build_record(key, "a", {"fail": 1}, tenantid="acme")
    service.write_records(
        first,
        first,
        service.build_record(key, "A"),
        service.build_record("holder.created", "b"),
        wire.build_midaz_record(service.lender.source, key, "a"),
    )
    for group in ("one", "two"):
        assert "Handled 3, ignored 1 repeats, dead-lettered 0" in service.run_consumer(
            STREAMING_CONSUMER_GROUP=service.group + group
        )
    assert sorted(Effect.objects.values_list("name", flat=True)) == sorted(
        f"{service.group}{group} {suffix}"
        for group in ("one", "two")
        for suffix in (
            f"{service.ledger.source} a acme",
            f"{service.ledger.source} A default",
            f"{service.lender.source} a default",
        )
    )


def test_failing_event_is_retried_and_dead_lettered_alone(service):
    service.create_topics()
    faulty_records = [
        service.build_record("job.done", fault, {"fault": fault})
        for fault in ("integrity", "deferred", "swallowed", "on_commit")
    ]
    failing = service.build_record("job.done", "bad", {"fail": 99, "card": "4111"})
    service.write_records(
        service.build_record("job.done", "before"),
        failing,
        *faulty_records,
        service.build_record("job.done", "after"),
    )
    output = service.run_consumer(STREAMING_CONSUMER_RETRY_BUDGET=3)
    assert service.effects == ["before", "on_commit", "after"]
    assert Counter(service.calls) == dict.fromkeys(
        ["bad", "integrity", "deferred", "swallowed"], 4
    ) | dict.fromkeys(service.effects, 1)
    assert [letter.id for letter in service.dead_letters] == [
        "bad",
        "integrity",
        "deferred",
        "swallowed",
    ]
    letter = service.dead_letters[0]
    assert (letter.key, letter.value) == (b"default", failing["value"])
    assert {
        name: value.decode() for name, value in failing["headers"]
    }.items() <= letter.headers.items()
    headers = get_failure_headers(letter)
    assert datetime.fromisoformat(headers.pop("first-failure-at")).tzinfo
    assert headers.pop("error-message").startswith("RuntimeError: failed on postgres://***@db")
    assert headers == {
        "source-topic": service.ledger.topic,
        "source-partition": "0",
        "source-offset": "1",
        "cause-kind": "handler",
        "error-class": "validation_error",
        "retry-count": "3",
        "producer-id": service.group,
    }
    assert "4111" not in output and "hunter2" not in output
    assert service.read_committed_offset() == 7


def test_failing_batch_dead_letters_only_failing_event(service):
    service.create_topics()
    service.write_records(
        *(
            service.build_record("bulk.item", number, {"fail": 99 * (number == 77)})
            for number in range(300)
        )
    )
    service.run_consumer(STREAMING_CONSUMER_RETRY_BUDGET=3)
    assert service.effects == [str(number) for number in range(300) if number != 77]
    assert [letter.id for letter in service.dead_letters] == ["77"]
    assert sum(line.startswith("batch") for line in service.calls) < 30


def test_malformed_records_are_dead_lettered_without_stopping_consumer(service):
    service.create_topics(config={"max.message.bytes": "4000000"})
    valid_record = service.build_record("job.done", "x")
    oversized_value = os.urandom(1_500_000)
    malformed = [
        valid_record | {"headers": []},
        valid_record | {"value": None},
        valid_record | {"value": b"{"},
        valid_record | {"value": b"[" * 500_000},
        valid_record | {"value": b"\xff", "key": b"\xff"},
        valid_record | {"headers": [*valid_record["headers"], ("ce-id", None)]},
        service.build_record("job.done", "a\x00b"),
        service.build_record("job.done", "x", subject=b"\xff"),
        valid_record | {"value": oversized_value},
        valid_record | {"headers": [("ce-id", oversized_value)]},
    ]
    foreign_record = wire.build_midaz_record("stranger", "job.done", "x") | {
        "topic": service.ledger.topic
    }
    service.write_records(*malformed, foreign_record, service.build_record("job.done", "last"))
    service.run_consumer()
    written = sorted(
        service.dead_letters, key=lambda letter: int(get_failure_headers(letter)["source-offset"])
    )
    letters = list(map(get_failure_headers, written))
    assert service.effects == ["last"]
    assert [(letter["cause-kind"], letter["error-class"]) for letter in letters] == [
        ("codec", "serialization_error")
    ] * 10 + [("source_mismatch", "validation_error")]
    assert (letters[8]["payload-omitted"], letters[8]["payload-bytes"], written[8].id) == (
        "true",
        "1500000",
        "x",
    )
    assert len(service.processes.start_command("streaming_dlq").wait_for_exit().splitlines()) == 11


def test_handler_receives_only_its_major_version(service):
    service.create_topics()
    service.write_records(
        *(
            service.build_record(key, f"{key}@{major}", schemaversion=f"{major}.3.0")
            for key in ("job.done", "versioned.thing")
            for major in (1, 2)
        )
    )
    assert "Skipping job.done 2.3.0" in service.run_consumer()
    assert service.effects == ["job.done@1", "versioned.thing@2"]


@pytest.mark.parametrize(("concurrency", "protocol"), [(1, "classic"), (4, "consumer")])
def test_rebalance_during_slow_handler_keeps_order_and_runs_each_event_once(
    service, concurrency, protocol
):
    service.create_topics(partitions=4)
    service.processes.env["STREAMING_KAFKA_OPTIONS"] = json.dumps({"group.protocol": protocol})
    # Or the broker may give the second consumer only the other producer's empty partitions.
    service.processes.env["STREAMING_CONSUMER_APPS"] = service.ledger.source
    count = 600 * concurrency
    service.write_records(
        *(
            service.build_record("job.done", number, {"sleep": 0.1}, tenantid=f"t{number % 20}")
            for number in range(count)
        )
    )
    first = service.start_consumer("--concurrency", concurrency)
    wait_until(lambda: service.effects)
    second = service.start_script(PRINTING_HANDLER, f"--concurrency={concurrency}")
    wait_until(lambda: "working" in second.output, 45)
    assert "Handled 0" not in first.stop() + second.stop()
    assert service.read_committed_offset(4) <= len(service.effects) < count
    service.start_script(
        "import time; time.sleep = lambda _: None", "--idle-exit=0.7"
    ).wait_for_exit()
    assert sorted(service.calls) == sorted(service.effects) == sorted(map(str, range(count)))
    by_tenant = sorted(map(int, service.effects), key=lambda number: number % 20)
    assert by_tenant == sorted(range(count), key=lambda number: number % 20)


def test_sigterm_finishes_running_handler(service):
    service.create_topics()
    service.write_records(
        service.build_record("job.done", "slow", {"sleep": 2}),
        service.build_record("job.done", "next"),
    )
    consumer = service.start_consumer()
    wait_until(lambda: service.calls)
    consumer.stop()
    assert (service.effects, service.read_committed_offset()) == (["slow"], 1)


def test_sigkill_during_handler_redelivers_event(service):
    service.create_topics()
    service.write_records(
        service.build_record("job.done", "quick"),
        service.build_record("job.done", "slow", {"sleep": 1}),
    )
    consumer = service.start_consumer()
    wait_until(lambda: len(service.calls) == 2)
    consumer.kill()
    consumer.wait_for_exit(-signal.SIGKILL)
    service.run_consumer()  # Waits out the dead member's session, longer than --idle-exit.
    assert (service.effects, service.calls) == (["quick", "slow"], ["quick", "slow", "slow"])


def test_database_outage_pauses_consumer_and_fails_health_check(service, postgresql):
    service.create_topics()
    service.write_records(
        *(service.build_record("job.done", number, {"sleep": 0.05}) for number in range(40))
    )
    port = find_free_port()
    consumer = service.start_script(
        SHORT_HEALTH_TIMEOUT, f"--health-port={port}", STREAMING_CONSUMER_RETRY_BUDGET=0
    )
    wait_until(lambda: len(service.calls) > 3)
    connection.close()
    postgresql.stop()
    try:
        wait_until(lambda: get_health_status(port) == 503)
    finally:
        postgresql.start()
    wait_until(lambda: len(service.effects) == 40)
    assert get_health_status(port) == 200
    assert "Paused until the database works" in consumer.stop()
    assert (service.effects, service.dead_letters) == (list(map(str, range(40))), [])


def test_missing_dead_letter_topic_blocks_offset_commit(service):
    service.create_topics()
    service.write_records(
        service.build_record("job.done", "bad", time="never"),
        service.build_record("job.done", "next"),
    )
    consumer = service.start_consumer(
        STREAMING_TOPIC_AUTO_PROVISION="false", STREAMING_RECORD_DELIVERY_TIMEOUT_S=1
    )
    wait_until(lambda: "Waiting until the dead-letter topic works" in consumer.output)
    wait_until(lambda: service.effects == ["next"])
    assert service.read_committed_offset() == 0
    service.kafka.create_topic(f"{service.stream.topic}.dlq")
    wait_until(lambda: service.read_committed_offset() == 2)
    assert [letter.id for letter in service.dead_letters] == ["bad"]


def test_consumer_waits_for_missing_topic(service):
    consumer = service.start_consumer()
    line = f"Waiting for the topic {service.ledger.topic}"
    wait_until(lambda: line in consumer.output)
    time.sleep(3.5)
    service.create_topics()
    service.write_records(service.build_record("job.done", "first"))
    wait_until(lambda: service.effects == ["first"], 15)
    assert consumer.stop().count(line) == 1


def test_dead_letters_are_listed_and_replayed(service):
    service.create_topics()
    assert "No dead letters" in service.processes.start_command("streaming_dlq").wait_for_exit()
    service.write_records(
        *(service.build_record("job.done", name, {"fail": 99}) for name in "ab"),
    )
    service.run_consumer(STREAMING_CONSUMER_RETRY_BUDGET=0)
    service.write_records(service.build_record("job.done", "c\x1b[2J"))
    service.run_consumer()

    def run_dlq(*arguments, code=0, **env):
        return service.processes.start_command("streaming_dlq", *arguments, **env).wait_for_exit(
            code
        )

    assert "handler: RuntimeError" in run_dlq() and "\x1b" not in run_dlq()
    assert "failed: RuntimeError" in run_dlq("--replay", "a", code=1)
    assert "No dead letter is named 'z'" in run_dlq("--replay", "z", code=1)
    assert "[replayed]" in run_dlq("--replay", "0:1", FIXED=1)
    assert [json.loads(line)["state"] for line in run_dlq("--json").splitlines()] == [
        "open",
        "handled",
        "open",
    ]
    assert "1 could not be replayed" in run_dlq("--replay", "all", code=1, FIXED=1)
    assert service.effects == ["b", "a"]


@pytest.mark.parametrize("name", ["CONSUMER_GROUP", "BROKERS", "CLOUDEVENTS_SOURCE"])
def test_missing_setting_is_named_in_error(service, name):
    assert f"Set STREAMING_{name}" in service.start_consumer(
        **{f"STREAMING_{name}": ""}
    ).wait_for_exit(1)


def test_invalid_input_is_named_in_error(service):
    assert "has quotes" in service.start_consumer(
        STREAMING_CONSUMER_GROUP='"reports"'
    ).wait_for_exit(1)
    assert "--concurrency must be 1 or more" in service.start_consumer(
        "--concurrency", "0"
    ).wait_for_exit(1)


def test_unresponsive_broker_keeps_consumer_healthy_and_sigterm_stops_it(service):
    service.create_topics()
    service.write_records(service.build_record("job.done", "first"))
    port = find_free_port()
    consumer = service.start_script(SHORT_HEALTH_TIMEOUT, f"--health-port={port}")
    wait_until(lambda: service.effects)
    service.kafka.pause()
    try:
        time.sleep(2.5)
        assert get_health_status(port) == 200
        consumer.terminate()
        assert "Handled 1" in consumer.wait_for_exit(seconds=40)
    finally:
        service.kafka.resume()
