"""A deep backlog, and what it costs the database: counted in rows and queries, not in time."""

import re
import signal
import time

import pytest
from django.db import connection

from midaz_streaming import tenant
from midaz_streaming.models import OutboxEvent
from midaz_streaming.outbox import process
from tests.integration.outbox.backends import UnresponsiveBackend
from tests.integration.outbox.support import (
    build_ledger_environment,
    get_order_numbers,
    group_by_subject,
    keep_events_unsent,
    outbox,
    publish_orders,
)
from tests.recorder import RecordingBackend
from tests.servers import wait_until
from tests.support import parametrize_databases, run_command

pytestmark = pytest.mark.slow
TABLE = OutboxEvent._meta.db_table
OTHER_SESSIONS = "pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"


def run_sql(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.description and cursor.fetchone()[0]


def count_rows_read():
    """Count the outbox's rows and index entries that were read. It lags by a second or so."""
    scanned = f"SELECT seq_tup_read FROM pg_stat_user_tables WHERE relname = '{TABLE}'"
    indexed = f"SELECT SUM(idx_tup_read) FROM pg_stat_user_indexes WHERE relname = '{TABLE}'"
    return run_sql(f"SELECT ({scanned}) + ({indexed})")


def count_final_rows_read():
    """End this process's connections, which makes them report, and count."""
    process.close_relays(5)
    connection.close()
    wait_until(
        lambda: not run_sql(f"SELECT COUNT(*) FROM {OTHER_SESSIONS} AND usename IS NOT NULL")
    )
    return count_rows_read()


def duplicate_row(row, count):
    """Add rows to a row's ordering key, much faster than publishing would."""
    columns = [item.column for item in OutboxEvent._meta.concrete_fields if not item.primary_key]
    new_id = "md5(number::text)::uuid::text"
    values = {"event_id": new_id, "headers": f"replace(headers, event_id, {new_id})"}
    quoted = {name: connection.ops.quote_name(name) for name in columns}
    run_sql(
        f"INSERT INTO {TABLE} ({', '.join(quoted.values())}) "
        f"SELECT {', '.join(values.get(name, quoted[name]) for name in columns)} "
        f"FROM {TABLE}, generate_series(1, {count}) number WHERE id = {row.id}"
    )


@parametrize_databases("postgresql", "pgbouncer")
def test_relay_holds_no_transaction_while_waiting_for_broker(sent, monkeypatch):
    pending_sends, send = [], RecordingBackend.send

    def send_or_hold(*call):
        if len(RecordingBackend.events) < 1500:
            send(*call)
        else:
            pending_sends.append(call)

    with monkeypatch.context() as patch:
        patch.setattr(RecordingBackend, "send", send_or_hold)
        publish_orders(range(3000))
        wait_until(lambda: pending_sends and outbox.count() == 1500)
        wait_until(
            lambda: not run_sql(f"SELECT COUNT(*) FROM {OTHER_SESSIONS} AND xact_start IS NOT NULL")
        )
        free = f"SELECT COUNT(*) FROM (SELECT id FROM {TABLE} FOR UPDATE SKIP LOCKED) unlocked"
        assert run_sql(free) == 1500
    for call in pending_sends:
        send(*call)
    wait_until(lambda: not outbox.exists())
    assert sorted(get_order_numbers(sent.events)) == list(range(3000))


def test_stalled_poller_is_replaced_when_lease_expires(database, sent, bare_processes):
    with keep_events_unsent():
        publish_orders(range(600), subject=lambda number: number % 200)
    stalled_relay = bare_processes.start_command(
        "streaming_relay", **build_ledger_environment(database, UnresponsiveBackend)
    )
    wait_until(lambda: "Sending" in stalled_relay.output)
    stalled_relay.send_signal(signal.SIGSTOP)
    stopped = time.monotonic()
    publish_orders([600])
    time.sleep(3)
    assert get_order_numbers(RecordingBackend.events) == [600]
    wait_until(lambda: len(RecordingBackend.events) > 1)
    assert time.monotonic() - stopped < 15
    wait_until(lambda: not outbox.exists())
    assert group_by_subject(sent.events[1:]) == {str(n): [n, n + 200, n + 400] for n in range(200)}


@pytest.mark.parametrize("analyzed_with", ["no rows", "one ordering key", "parked rows"])
def test_drain_with_stale_statistics_reads_few_rows(sent, analyzed_with):
    run_sql(f"TRUNCATE {TABLE}")
    run_sql(f"ALTER TABLE {TABLE} SET (autovacuum_enabled = false)")
    try:
        with keep_events_unsent(), tenant("" if analyzed_with == "parked rows" else "acme"):
            publish_orders(range(1000), subject=lambda _: "one")
        for statement in ["ANALYZE", "DELETE FROM"][:: -1 if analyzed_with == "no rows" else 1]:
            run_sql(f"{statement} {TABLE}")
        with keep_events_unsent():
            with tenant(""):
                publish_orders(range(1000), subject=lambda number: f"parked {number}")
            publish_orders(range(1000), subject=lambda number: number % 500)
        before = count_final_rows_read()
        for number in range(1000, 1100):
            publish_orders([number], subject=lambda number: number % 500)
        wait_until(lambda: len(RecordingBackend.events) == 1100)
        assert count_final_rows_read() - before < 30_000
    finally:
        run_sql(f"ALTER TABLE {TABLE} RESET (autovacuum_enabled)")
    assert all(item == sorted(item) for item in group_by_subject(RecordingBackend.events).values())


@pytest.mark.parametrize("subject", [str, lambda _: "one"], ids=["many subjects", "one subject"])
def test_drain_reads_rows_in_proportion_to_backlog(sent, subject):
    def drain_backlog(count):
        run_sql(f"TRUNCATE {TABLE}")
        RecordingBackend.events.clear()
        with keep_events_unsent():
            publish_orders(range(count), subject)
        before = count_final_rows_read()
        run_command("streaming_relay", "--once")
        assert len(RecordingBackend.events) == count
        return count_final_rows_read() - before

    # A small backlog may fit in one read, so the larger is also allowed ten reads of each row.
    assert drain_backlog(15_000) <= max(12 * drain_backlog(1500), 10 * 15_000)


def test_drain_of_one_subject_in_reverse_order_is_linear(sent):
    run_sql(f"TRUNCATE {TABLE}")
    with keep_events_unsent():
        publish_orders(range(15_000), subject=lambda _: "one")
    # Retries, and commits of different sizes, leave later rows due before earlier ones.
    run_sql(f"UPDATE {TABLE} SET due = 1000 - (id - {outbox.first().id}) / 500")
    run_sql(f"VACUUM {TABLE}")
    before = count_final_rows_read()
    run_command("streaming_relay", "--once")
    assert get_order_numbers(RecordingBackend.events) == list(range(15_000))
    assert count_final_rows_read() - before < 20 * 15_000


def test_blocked_events_are_not_read_again(sent):
    with keep_events_unsent():
        with tenant(""):
            publish_orders([-1], subject=lambda _: "stuck")
        publish_orders([-1], subject=lambda _: "stuck")
    duplicate_row(outbox.last(), 300_000)
    try:
        publish_orders(range(200), str)
        wait_until(lambda: len(RecordingBackend.events) == 200, 60)

        def is_idle():
            before = count_rows_read()
            time.sleep(2)
            return count_rows_read() - before < 1000

        wait_until(is_idle, 60)  # Once they have been seen, they are not looked at again.
        before = count_rows_read()
        for first in range(200, 1200, 200):
            publish_orders([-1], subject=lambda _: "stuck")
            publish_orders([first], str)
            publish_orders(range(first + 1, first + 200), str)
            wait_until(lambda: len(RecordingBackend.events) == first + 200)  # noqa: B023
            time.sleep(0.5)
        assert count_final_rows_read() - before < 30_000
        assert sorted(get_order_numbers(RecordingBackend.events)) == list(range(1200))
    finally:
        process.close_relays(1)
        run_sql(f"TRUNCATE {TABLE}")


IDLE_SCRIPT = """
    import time
    from django.core.signals import request_finished, request_started
    from django.db.backends.signals import connection_created

    def log_query(execute, *statement):
        print(f"Query at {time.time()}")
        return execute(*statement)

    def add_wrapper(connection, **_):
        if log_query not in connection.execute_wrappers:
            connection.execute_wrappers.append(log_query)

    connection_created.connect(add_wrapper)
    request_started.send(None)
    request_finished.send(None)
    time.sleep(200)
"""


@parametrize_databases("postgresql", "sqlite")
def test_idle_process_runs_about_one_query_per_second(database, sent, bare_processes):
    with keep_events_unsent(STREAMING_CLOUDEVENTS_SOURCE="lender"):
        publish_orders(range(500))
    with keep_events_unsent():
        with tenant(""):
            publish_orders([0], subject=lambda _: "stuck")
        publish_orders(range(1500), subject=lambda _: "stuck")
    idle_processes = [
        bare_processes.start_script(
            IDLE_SCRIPT, **build_ledger_environment(database, RecordingBackend)
        )
        for _ in range(4)
    ]
    wait_until(lambda: all("Query" in item.output for item in idle_processes), 60)
    time.sleep(2)
    start = time.time()
    time.sleep(5)
    counts = sorted(
        sum(start <= float(at) < start + 5 for at in re.findall(r"Query at (\S+)", item.output))
        for item in idle_processes
    )
    assert 1 <= counts[0] <= counts[-2] <= 7
    assert counts[-1] <= 15  # The poller also keeps its lease.
    assert outbox.count() == 2001
