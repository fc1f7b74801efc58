"""Django's tasks framework, with its default backend and with django-tasks-db's worker."""

import time

from django.core.management import call_command
from django.tasks import task

from tests.recorder import RecordingBackend
from tests.servers import wait_until
from tests.support import create_transaction
from tests.writes import create_operations, get_operation_amounts


@task
def create_payment(pause):
    row = create_transaction()
    create_operations(row, 1)
    time.sleep(pause)
    create_operations(row, 2)


def test_pause_in_worker_task_loses_no_operation(sent):
    create_transaction()  # The worker's own write belongs to none of its tasks.
    create_payment.using(backend="database").enqueue(2.5)
    call_command("db_worker", "--batch", "--no-startup-delay", "--no-reload", "--backend=database")
    wait_until(lambda: RecordingBackend.events)
    assert [get_operation_amounts(event) for event in RecordingBackend.events] == [[1, 2]]
    assert [get_operation_amounts(event) for event in sent.events] == [[1, 2], []]


def test_pause_in_immediate_task_loses_no_operation(sent):
    create_payment.enqueue(2.5)
    wait_until(lambda: RecordingBackend.events)
    assert [get_operation_amounts(event) for event in RecordingBackend.events] == [[1, 2]]


def test_immediate_task_leaves_drafts_of_caller(sent):
    row = create_transaction()
    create_payment.enqueue(0.2)
    create_operations(row, 1, 2)
    assert [get_operation_amounts(event) for event in sent.events] == [[1, 2]] * 2
