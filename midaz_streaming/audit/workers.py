"""Runs a job's batches in this process, or in several worker processes."""

import gc
import multiprocessing
import os
import pickle
import signal
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from threading import Thread
from typing import Any, Self

import django
from django.db import reset_queries

from midaz_streaming.audit.report import AuditError

# This module is imported in a worker before Django is set up, so it must not import a model.
_worker_job: object = None


class WorkerPool:
    """Calls the methods of `job`. With more than one worker, each process gets a copy of it."""

    def __init__(self, job: object, worker_count: int) -> None:
        self._job, self._worker_count = job, worker_count
        self._executor: ProcessPoolExecutor | None = None
        if worker_count > 1:
            # A forked process would inherit this one's connections and Kafka clients.
            self._executor = ProcessPoolExecutor(
                worker_count,
                multiprocessing.get_context("spawn"),
                _initialize_worker,
                (pickle.dumps(job),),
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        if self._executor is not None:
            self._executor.shutdown(cancel_futures=True)

    def map_batches(self, method_name: str, batches: Iterable[tuple[Any, ...]]) -> Iterator[Any]:
        """Yield the method's result for each tuple of arguments, in order."""
        if self._executor is None:
            for arguments in batches:
                yield getattr(self._job, method_name)(*arguments)
            return
        futures: deque[Future[Any]] = deque()
        try:
            for arguments in batches:
                futures.append(self._executor.submit(_call_job, method_name, arguments))
                if len(futures) > 2 * self._worker_count:
                    yield futures.popleft().result()
            while futures:
                yield futures.popleft().result()
        except BrokenProcessPool:
            raise AuditError("A worker process has died. Run the command again.") from None


def _initialize_worker(pickled_job: bytes) -> None:
    global _worker_job
    # Ctrl-C reaches the whole process group, and the parent stops its workers between batches.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    Thread(target=_exit_with_parent, daemon=True).start()
    django.setup()
    _worker_job = pickle.loads(pickled_job)
    gc.freeze()
    gc.set_threshold(100_000)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _call_job(method_name: str, arguments: tuple[Any, ...]) -> Any:
    reset_queries()
    return getattr(_worker_job, method_name)(*arguments)
