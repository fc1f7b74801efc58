"""django-rq, whose worker forks a work horse for each job and ends it with `os._exit`."""

import time

import django_rq
import pytest

from midaz_streaming.models import OutboxEvent
from tests.contrib.redis_backed import tasks
from tests.recorder import RecordingBackend
from tests.servers import find_free_port, wait_until
from tests.support import create_transaction
from tests.writes import create_operations, execute_sql, get_operation_amounts

pytestmark = pytest.mark.slow


@pytest.fixture
def run_worker(processes, stream, kafka):
    """Runs a worker until the queue is empty."""

    def run_worker(*options, **env):
        worker = processes.start_command("rqworker", "--burst", *options, **env)
        # Not for its exit: RQ sometimes waits a minute for its own subscriber thread.
        wait_until(lambda: "done, quitting" in worker.output)

    kafka.create_topic(stream.topic)
    return run_worker


def read_amounts(stream):
    return [get_operation_amounts(record) for record in stream.read()]


@pytest.mark.parametrize("outbox", ["true", "false"])
def test_work_horse_sends_events_before_exit(run_worker, stream, outbox):
    django_rq.enqueue(tasks.create_payment)
    django_rq.enqueue(tasks.create_payment_in_atomic)
    django_rq.enqueue(tasks.create_payment, fail=True)
    run_worker(STREAMING_OUTBOX=outbox)
    assert read_amounts(stream) == [[1, 2]] * 3
    assert not OutboxEvent.objects.exists()


@pytest.mark.parametrize("worker", ["rq.Worker", "rq.SimpleWorker"])
def test_pause_in_job_loses_no_operation(run_worker, stream, worker):
    django_rq.enqueue(tasks.create_payment, 2.5)
    run_worker("--worker-class", worker)
    assert [get_operation_amounts(record) for record in stream.wait_for(1)] == [[1, 2]]


def test_broker_outage_delays_job_briefly_and_later_job_sends_backlog(run_worker, stream):
    first, second = (
        django_rq.enqueue(tasks.create_many_payments, 2500),
        django_rq.enqueue(time.time),
    )
    run_worker(STREAMING_BROKERS=f"127.0.0.1:{find_free_port()}")
    first.refresh()
    assert second.return_value() - first.ended_at.timestamp() < 5
    assert OutboxEvent.objects.count() == 2500

    django_rq.enqueue(tasks.create_payment_in_atomic)
    run_worker()
    assert len(stream.read()) == 2501
    assert not OutboxEvent.objects.exists()


def test_later_job_finalizes_draft_of_killed_work_horse(run_worker, stream):
    django_rq.enqueue(tasks.create_payment_and_kill_process)
    run_worker()
    execute_sql("UPDATE midaz_streaming_outboxevent SET created = created - 11000")
    execute_sql("UPDATE midaz_streaming_lease SET expires = expires - 11000")
    django_rq.enqueue(tasks.create_payment_in_atomic)
    run_worker()
    assert sorted(read_amounts(stream)) == [[], [1, 2]]


def test_pause_in_synchronous_job_loses_no_operation(sent):
    django_rq.get_queue(is_async=False).enqueue(tasks.create_payment, 2.5)
    wait_until(lambda: RecordingBackend.events)
    assert [get_operation_amounts(event) for event in RecordingBackend.events] == [[1, 2]]


def test_synchronous_job_leaves_drafts_of_caller(sent):
    row = create_transaction()
    django_rq.get_queue(is_async=False).enqueue(tasks.create_payment, 0.2)
    create_operations(row, 1, 2)
    assert [get_operation_amounts(event) for event in sent.events] == [[1, 2]] * 2
