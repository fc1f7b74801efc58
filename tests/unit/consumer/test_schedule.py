"""The order in which records reach the workers, and how long a failing one is retried."""

import json
from random import Random

import pytest
from confluent_kafka import Message

from midaz_streaming.consumer import failures
from midaz_streaming.consumer.registry import Handler
from midaz_streaming.consumer.schedule import Partition, Record, Schedule
from midaz_streaming.testing import build_event

SINGLE_HANDLERS, BATCH_HANDLERS = (
    (Handler(print, ("*",), None, 1, batch),) for batch in (False, True)
)


def build_record(partition, subject, parent=None, handlers=SINGLE_HANDLERS, tenant="default"):
    data = {"id": subject} | ({"parentTransactionId": parent} if parent else {})
    key = "transaction.reverted" if parent else "transaction.posted"
    event = build_event(key, data, subject=subject, tenant_id=tenant)
    return Record(Message(value=json.dumps(data).encode()), partition, event, handlers)


def build_random_records(random, partitions):
    return [
        build_record(
            random.choice(partitions),
            str(random.randrange(15)),
            random.choice([None, None, str(random.randrange(15))]),
            random.choice([SINGLE_HANDLERS, BATCH_HANDLERS, BATCH_HANDLERS, BATCH_HANDLERS]),
        )
        for _ in range(120)
    ]


def list_keys(record):
    subjects = {record.event.subject, record.event.data.get("parentTransactionId")} - {None}
    return {(record.partition, name) for name in subjects}


@pytest.mark.parametrize("seed", range(40))
def test_records_with_one_ordering_key_stay_in_order_under_random_operations(seed):
    random, schedule, partitions = Random(seed), Schedule(), [Partition(), Partition()]
    unfetched, waiting, running = build_random_records(random, partitions), [], []
    for _ in range(20_000):
        step = random.random()
        if step < 0.1:
            fetched, unfetched = unfetched[:10], unfetched[10:]
            schedule.add_records(fetched)
            waiting += fetched
        elif step < 0.102:
            schedule.drop_partition(revoked := partitions[0])
            unfetched, waiting = (
                [record for record in records if record.partition is not revoked]
                for records in (unfetched, waiting)
            )
        elif step < 0.6 and (batch := schedule.take_records(0)):
            assert len(batch) == 1 or {record.handlers for record in batch} == {BATCH_HANDLERS}
            for index, record in enumerate(batch):
                assert not any(record in other for other in running)
                earlier = set(waiting[: waiting.index(record)]) - set(batch[:index])
                assert not any(list_keys(record) & list_keys(other) for other in earlier)
            running.append(batch)
        elif running:
            batch = running.pop(random.randrange(len(running)))
            if random.random() < 0.7:
                schedule.finish_records(batch)
                waiting = [record for record in waiting if record not in batch]
            elif len(batch) > 1:
                schedule.requeue_records(batch, len(batch) // 2)
            else:
                schedule.delay_record(batch[0], 0, 0)
        for partition in partitions:
            assert schedule.list_unfinished(partition) == [
                record for record in waiting if record.partition is partition
            ]
        if not (unfetched or waiting):
            break
    assert (
        waiting,
        schedule.buffered_bytes,
        [partition.last_record_by_key for partition in partitions],
    ) == ([], 0, [{}, {}])


@pytest.mark.parametrize("seed", range(5))
def test_single_worker_keeps_arrival_order(seed):
    schedule, handled = Schedule(), []
    schedule.add_records(records := build_random_records(Random(seed), [Partition()]))
    while batch := schedule.take_records(0):
        handled += batch
        schedule.finish_records(batch)
    assert handled == records


def test_same_subject_of_other_tenant_or_resource_is_not_blocked():
    schedule, partition = Schedule(), Partition()
    records = [build_record(partition, "1", tenant=name) for name in "aab"]
    for key in ("item.updated", "customer.updated"):
        event = build_event(key, subject="1", tenant_id="a")
        records.append(Record(Message(), partition, event, SINGLE_HANDLERS))
    schedule.add_records(records)
    expected = [[records[0]], [records[2]], [records[3]], [records[4]], []]
    assert [schedule.take_records(0) for _ in range(5)] == expected


def test_batch_has_at_most_thousand_events():
    schedule, partition = Schedule(), Partition()
    schedule.add_records(
        build_record(partition, str(number % 7), handlers=BATCH_HANDLERS) for number in range(1200)
    )
    assert len(schedule.take_records(0)) == 1000


def test_slow_failure_lets_ready_records_go_first():
    schedule, partition = Schedule(), Partition()
    schedule.add_records(records := [build_record(partition, subject) for subject in "abc"])
    schedule.delay_record(*schedule.take_records(0), 0, attempt_seconds=0)
    assert schedule.take_records(0) == records[:1]
    schedule.delay_record(records[0], 0, attempt_seconds=60)
    assert [schedule.take_records(0) for _ in range(3)] == [records[1:2], records[2:], records[:1]]


@pytest.mark.parametrize(("budget", "seconds"), [(None, 900), (3, 0.7), (0, 0), (400, 1976.3)])
def test_retries_end_at_budget_or_timeout(configure, monkeypatch, budget, seconds):
    configure(STREAMING_CONSUMER_RETRY_BUDGET=budget)
    waits, retry_state = [], failures.RetryState()
    monkeypatch.setattr(failures, "monotonic", lambda: sum(waits))
    while not (failure := retry_state.record_error(ConnectionError())):
        waits.append(retry_state.get_backoff_seconds())
    assert waits[:8] == [0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 5, 5][:budget]
    assert seconds <= round(sum(waits), 1) < seconds + (5 if budget is None else 0.1)
    assert failure.retry_count == len(waits)
