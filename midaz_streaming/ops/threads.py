"""Runs a call that may hang on its own thread, so that the caller can wait with a timeout."""

from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread

from django.db import connections


def run_in_thread[T](function: Callable[[], T]) -> Future[T]:
    """Start `function` with its own database connections, and return its future.

    Unlike an executor's thread, a daemon thread that hangs does not prevent the process's exit.
    """
    future = Future[T]()

    def run() -> None:
        try:
            try:
                result = function()
            finally:
                connections.close_all()
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(result)

    Thread(target=run, daemon=True).start()
    return future
