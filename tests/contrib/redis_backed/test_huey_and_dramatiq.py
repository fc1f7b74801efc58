"""The workers of huey and Dramatiq, which keep running after a task."""

import pytest

from tests.contrib.redis_backed import tasks
from tests.writes import get_operation_amounts

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("enqueue", "command"),
    [
        (tasks.huey_task, "django run_huey"),
        (tasks.dramatiq_actor.send, "django rundramatiq -p 1 -t 1"),
        (tasks.dramatiq_actor.send, "dramatiq tests.contrib.redis_backed.plain_dramatiq -p 1 -t 1"),
    ],
    ids=["huey", "django-dramatiq", "dramatiq"],
)
def test_each_worker_task_is_one_unit_of_work(processes, stream, kafka, enqueue, command):
    kafka.create_topic(stream.topic)
    enqueue(2.5, fail=True)
    enqueue()
    worker = processes.start_python("-m", *command.split())
    assert [get_operation_amounts(record) for record in stream.wait_for(2)] == [[1, 2]] * 2
    worker.stop()
