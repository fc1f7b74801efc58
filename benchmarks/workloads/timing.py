"""Times writes. A write is a function that prepares its rows and returns the call to time."""

import time
from contextlib import contextmanager
from statistics import median

from django.core.signals import request_finished, request_started
from django.db import connection, transaction
from django.utils.module_loading import import_string

from benchmarks.workloads.publishers import publisher


def measure_seconds(function, *arguments, **options):
    started_at = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - started_at


def measure_median_seconds(function, call_count):
    return median(measure_seconds(function) for _ in range(call_count))


@contextmanager
def simulate_request():
    request_started.send(None)
    yield
    request_finished.send(None)


def measure_writes(write, write_count, *arguments):
    """Return the seconds of each write. It runs in `atomic()`, unless its name says otherwise."""
    prepare_write = import_string(f"benchmarks.workloads.{write}")
    enter_block = simulate_request if write.endswith("in_autocommit") else transaction.atomic

    def run_in_block(call):
        with enter_block():
            call()

    calls = [prepare_write(*arguments) for _ in range(write_count)]
    return [measure_seconds(run_in_block, call) for call in calls]


def measure_delivery():
    """Return the seconds that it takes to deliver the remaining events."""
    return measure_seconds(publisher.deliver_events)


def measure_with_delivery(write, write_count, *arguments):
    return measure_writes(write, write_count, *arguments), measure_delivery()


def count_statements(write, *arguments):
    call = import_string(f"benchmarks.workloads.{write}")(*arguments)
    statements = []

    def record_statement(execute, sql, *other_arguments):
        statements.append(sql)
        return execute(sql, *other_arguments)

    with connection.execute_wrapper(record_statement), transaction.atomic():
        call()
    publisher.deliver_events()
    return len(statements)
