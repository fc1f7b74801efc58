"""Django's tasks framework: each task is a unit of work."""

from typing import Any

from django.tasks import signals

from midaz_streaming.capture.unit_of_work import finish_task, start_task


def install_integration() -> None:
    """Connect to the framework's signals."""
    signals.task_started.connect(_start_task)
    signals.task_finished.connect(_finish_task)


def _start_task(task_result: Any, **_: Any) -> None:
    start_task(task_result.id)


def _finish_task(task_result: Any, **_: Any) -> None:
    finish_task(task_result.id)
