"""Celery: each task is a unit of work, and a prefork child flushes its events before it exits."""

from typing import Any

from celery import signals

from midaz_streaming.capture.unit_of_work import finish_task, start_task
from midaz_streaming.outbox.process import close_relays


def install_integration() -> None:
    """Connect to Celery's signals."""
    signals.task_prerun.connect(_start_task)
    signals.task_postrun.connect(_finish_task)
    # A prefork child exits without running `atexit` functions.
    signals.worker_process_shutdown.connect(close_relays)


def _start_task(task_id: str, **_: Any) -> None:
    start_task(task_id)


def _finish_task(task_id: str, **_: Any) -> None:
    finish_task(task_id)
