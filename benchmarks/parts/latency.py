"""How long after its commit an event reaches a consumer."""

import json
import random
import time
from collections import defaultdict
from statistics import quantiles

import psycopg
from confluent_kafka import TopicPartition

from benchmarks.connect import DebeziumServer, build_router_options, is_replicating
from benchmarks.harness import ConfiguredPostgreSQL, call_concurrently
from benchmarks.report import Result
from benchmarks.rounds import rotate_order, warm_up_contenders
from tests.servers import wait_until

EVENT_NAMES = ("posted", "committed", "reverted")
WRITER_COUNT = 8
WRITES_PER_SECOND = 160  # For all writers together, which is well within what two cores carry.


def _build_schedules(rng, writes_per_name):
    """Return each writer's schedule: the event names shuffled, at random offsets."""
    schedules = []
    for _ in range(WRITER_COUNT):
        event_names = list(EVENT_NAMES * writes_per_name)
        rng.shuffle(event_names)
        duration = len(event_names) * WRITER_COUNT / WRITES_PER_SECOND
        offsets = sorted(rng.uniform(0, duration) for _ in event_names)
        schedules.append(list(zip(offsets, event_names, strict=True)))
    return schedules


def _run_turn(writers, reader, schedules):
    """Return the event name of each write, and the milliseconds from its commit to its arrival."""
    for writer, schedule in zip(writers, schedules, strict=True):
        writer("pacing.schedule_writes", schedule)
    start_time = time.monotonic() + 0.05
    for writer in writers:
        writer.send_call("pacing.run_schedule", start_time)
    arrivals = []
    for _ in range(sum(map(len, schedules))):
        message = reader.poll(30)
        arrivals.append((message, time.monotonic()))
        assert message is not None, f"{writers[0].name}: an event did not arrive"
    arrivals_by_id = {json.loads(message.value())["id"]: (message, at) for message, at in arrivals}
    delays = []
    for writer in writers:
        for row_id, event_name, committed_at in writer.receive_result():
            message, arrived_at = arrivals_by_id[row_id]
            if writer.name == "ours":
                assert dict(message.headers())["ce-eventtype"] == event_name.encode()
            delays.append((event_name, (arrived_at - committed_at) * 1000))
    call_concurrently(writers, "timing.measure_delivery")
    return delays


def _start_debezium_contender(harness):
    postgresql = harness.enter_context(ConfiguredPostgreSQL("wal_level=logical"))
    contender = harness.start_contender("Debezium", postgresql.create)
    database = harness.enter_context(psycopg.connect(contender.database_url, autocommit=True))
    database.execute(
        "CREATE TABLE outbox (id bigserial PRIMARY KEY, ce_id text, aggregatetype text, "
        "aggregateid text, payload text)"
    )
    options = build_router_options() | {"poll.interval.ms": 1}  # Its lowest latency.
    harness.enter_context(DebeziumServer(harness.kafka, postgresql, contender.source, options))
    wait_until(lambda: is_replicating(database), 90)
    # Let the JIT compiler finish.
    event_count = harness.select_size(20_000, 10)
    contender("timing.measure_writes", "transactions.prepare_peer_backlog", 1, event_count)
    wait_until(lambda: contender.topic.count_records() == event_count, 90, 0.5)
    return contender


def measure_latency(harness):
    rng = random.Random(1)
    contenders = [_start_debezium_contender(harness), *harness.start_contenders(["ours", "bare"])]
    groups = []
    for contender in contenders:
        siblings = [harness.start_sibling(contender) for _ in range(WRITER_COUNT - 1)]
        writers = warm_up_contenders(harness, [contender, *siblings])
        time.sleep(1)  # Debezium's writers cannot wait for delivery.
        reader = harness.enter_context(contender.topic.open_reader())
        reader.assign([TopicPartition(contender.topic.name, 0, contender.topic.count_records())])
        _run_turn(writers, reader, _build_schedules(rng, 2))
        groups.append((writers, reader))

    round_count, turn_count, writes_per_name = harness.select_size((5, 2, 16), (2, 1, 2))
    percentiles = defaultdict(list)
    for round_index in range(round_count):
        delays = defaultdict(list)
        for turn in range(turn_count):
            schedules = _build_schedules(rng, writes_per_name)
            for writers, reader in rotate_order(groups, round_index * turn_count + turn):
                for event_name, delay in _run_turn(writers, reader, schedules):
                    delays[writers[0].name, event_name].append(delay)
                    delays[writers[0].name, "all"].append(delay)
        for key, values in delays.items():
            percentiles[key].append(quantiles(values, n=100, method="inclusive")[98])

    work = f"Commit to consumer, p99, {WRITER_COUNT} writers"
    ours, debezium = percentiles["ours", "all"], percentiles["Debezium", "all"]
    yield Result(work, " ms", ours, "Debezium", debezium, at_most=0.5)
    for event_name in EVENT_NAMES:
        ours, bare = percentiles["ours", event_name], percentiles["bare", event_name]
        yield Result(f"The same, `{event_name}`", " ms", ours, "bare producer", bare, at_most=1.5)
