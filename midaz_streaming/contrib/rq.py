"""RQ: each job is a unit of work, and a work horse flushes its events before it exits."""

from collections.abc import Callable
from functools import cache
from typing import Any

from rq import Queue, Worker

from midaz_streaming.capture.unit_of_work import run_task
from midaz_streaming.orm.patches import wrap_method
from midaz_streaming.outbox import process


@cache
def install_integration() -> None:
    """Wrap the methods that run a job in a worker and in a synchronous queue."""
    # Another package may have set its own wrapper on a subclass.
    for worker_class in Worker.__mro__:
        if "perform_job" in vars(worker_class):
            wrap_method(worker_class, "perform_job", _perform_job)
    wrap_method(Queue, "run_job", run_task)


def _perform_job(perform_job: Callable[..., Any], worker: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return run_task(perform_job, worker, *args, **kwargs)
    finally:
        if worker.is_horse:  # It exits through `os._exit`, which skips `atexit` functions.
            process.close_short_lived()
