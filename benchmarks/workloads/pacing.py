"""Writes on a schedule, and records when each COMMIT returned."""

import time

from django.db import connections, transaction

from benchmarks.workloads.publishers import publisher
from benchmarks.workloads.transactions import build_entry, insert_entry, save_entry

_scheduled_writes = []


def _prepare_entry(event_name):
    """Return the transaction and the operations whose save publishes `event_name`."""
    if event_name == "posted":
        return build_entry()
    if event_name == "reverted":
        original, _ = insert_entry("NOTED")
        return build_entry(parent_transaction=original)
    row, operations = insert_entry("PENDING")
    row.status = "APPROVED"
    return row, operations


def schedule_writes(schedule):
    """Prepare a write for each pair of an offset in seconds and an event name."""
    with transaction.atomic():
        _scheduled_writes[:] = [
            (offset, event_name, *_prepare_entry(event_name)) for offset, event_name in schedule
        ]


def run_schedule(start_time):
    """Return the id, the event name and the commit time of each scheduled write."""
    connection = connections["default"]
    original_commit = connection._commit
    commit_times = []

    def commit_and_record():
        """An `on_commit` callback would not do, since it might run after the contender's own."""
        original_commit()
        commit_times.append(time.monotonic())

    connection._commit = commit_and_record
    results = []
    for offset, event_name, row, operations in _scheduled_writes:
        time.sleep(max(0, start_time + offset - time.monotonic()))
        commit_times.clear()
        with transaction.atomic():
            if event_name == "committed":
                row.save()
                publisher.publish_transaction(row, operations)
            else:
                save_entry(row, operations)
        results.append((str(row.pk), event_name, commit_times[0]))
    connection._commit = original_commit
    return results
