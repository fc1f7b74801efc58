"""Delivery beside what else a project has in its databases, and does with them."""

import json
import socket
from contextlib import contextmanager

import environ
import pytest
from django.db import connection, transaction

from midaz_streaming import flush
from midaz_streaming.models import OutboxEvent
from midaz_streaming.ops.problems import diagnose_errors
from midaz_streaming.outbox import process
from testproject.ledger.models import Position, Transaction
from tests.chaos.postgresql import Standby
from tests.conftest import use_database
from tests.integration.outbox.support import (
    build_ledger_environment,
    get_order_numbers,
    keep_events_unsent,
    on_each_database,
    outbox,
    publish_orders,
    read_status_report,
)
from tests.recorder import RecordingBackend
from tests.servers import wait_until
from tests.support import run_command, run_concurrently


@pytest.fixture(params=["standby", "second name", "hanging"])
def unused_url(request, database, postgresql):
    if request.param == "standby":
        with Standby(postgresql) as standby:
            yield database.replace(f":{postgresql.port}/", f":{standby.port}/")
    elif request.param == "second name":
        yield database
    else:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            yield f"postgres://nobody@127.0.0.1:{listener.getsockname()[1]}/unused"


WAIT_FOR_DELIVERY_ERROR_SCRIPT = """
import time
from django.core.signals import request_started
from midaz_streaming.models import DeliveryError

request_started.send(None)
while not DeliveryError.objects.exists():
    time.sleep(0.05)
"""
HEALTH_SCRIPT = """
from django.test import Client

response = Client(SERVER_NAME="localhost").get("/health/streaming")
causes = [problem["problem"] for problem in response.json().get("problems", [])]
print(response.status_code, response.json()["backlog"], causes)
"""


@pytest.mark.slow
def test_unused_alias_does_not_affect_delivery(kafka_stream, processes, unused_url, tmp_path):
    (tmp_path / "with_alias.py").write_text(
        "from tests.settings import *\n"
        f"DATABASES = {{'unused': {environ.Env.db_url_config(unused_url)}, **DATABASES}}\n"
    )
    processes.env["DJANGO_SETTINGS_MODULE"] = "with_alias"
    processes.env["PYTHONPATH"] += f":{tmp_path}"
    with keep_events_unsent():
        publish_orders(range(10))
    down = {
        "STREAMING_BACKEND": "tests.integration.outbox.backends.FailingBackend",
        "STREAMING_CLOSE_TIMEOUT_S": 1,
    }
    script = WAIT_FOR_DELIVERY_ERROR_SCRIPT + HEALTH_SCRIPT
    output = processes.start_script(script, **down).wait_for_exit(seconds=30)
    backend_problem = diagnose_errors(["ConnectionError: down"]).cause
    assert f"503 10 {[backend_problem]}" in output.splitlines()
    assert processes.start_command("streaming_relay", "--once").wait_for_exit(seconds=30) == (
        "Nothing is left to send.\n"
    )
    script = "publish('order.placed', {'n': 10}); assert flush(20)" + HEALTH_SCRIPT
    assert processes.start_script(script).wait_for_exit(seconds=30) == "200 0 []\n"
    assert sorted(get_order_numbers(kafka_stream.read())) == list(range(11))
    assert list(
        json.loads(processes.start_command("streaming_status", "--json").wait_for_exit())["outbox"]
    ) == ["default"]


@pytest.mark.slow
def test_locked_database_delays_no_other(sent, postgresql):
    with use_database("other", postgresql.create("other")):
        run_command("migrate", "--database", "other")
        with transaction.atomic("other"):
            Transaction.objects.using("other").create(status="APPROVED", amount=1)
        assert sent.names == ["posted"]
        with transaction.atomic("other"), transaction.get_connection("other").cursor() as cursor:
            cursor.execute("LOCK midaz_streaming_outboxevent, midaz_streaming_lease")
            wait_until(lambda: count_lock_waits() > 0)
            publish_orders([0])
            publish_orders(range(1, 300))
            wait_until(lambda: len(RecordingBackend.events) == 301 and not outbox.exists())


def count_lock_waits():
    with connection.cursor() as cursor:
        cursor.execute("SELECT COUNT(*) FROM pg_locks WHERE NOT granted")
        return cursor.fetchone()[0]


@pytest.mark.slow
def test_exhausted_pool_causes_no_duplicates(database, kafka_stream, processes):
    relay = processes.start_command("streaming_relay")
    wait_until(lambda: "Relaying" in relay.output)

    def run_long_request():
        for number in range(58):
            publish_orders([number])
        wait_until(lambda: not outbox.exists())

    with use_database("default", database, OPTIONS={"pool": {"min_size": 2, "max_size": 2}}):
        try:
            run_concurrently(run_long_request, run_long_request)
            assert flush()
        finally:
            process.close_relays(1)
            connection.close_pool()
    relay.stop()
    assert sorted(get_order_numbers(kafka_stream.read())) == sorted([*range(58)] * 2)


@contextmanager
def rename_table(table):
    with connection.cursor() as cursor:
        cursor.execute(f"ALTER TABLE {table} RENAME TO elsewhere")
        try:
            yield
        finally:
            cursor.execute(f"ALTER TABLE elsewhere RENAME TO {table}")


@on_each_database
def test_missing_outbox_table_fails_health_and_status(sent, client):
    with rename_table(OutboxEvent._meta.db_table):
        assert client.get("/health/streaming").status_code == 503
        assert any("'default'" in item["problem"] for item in read_status_report()["problems"])
    assert client.get("/health/streaming").status_code == 200


READER_SCRIPT = """
    import time
    from testproject.ledger.models import Position
    assert Position.objects.count() > 1
    for _ in Position.objects.iterator(chunk_size=1):
        print("Reading")
        time.sleep(200)
"""
# With nothing to flush to the disk and no other thread, it only sleeps to wait for a lock.
WRITER_SCRIPT = """
    import resource, time
    from django.db import connection
    from testproject.ledger.models import Position
    connection.cursor().execute("PRAGMA synchronous = OFF")
    Position.objects.update(total=1)
    before, until = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw, time.monotonic() + 3
    while time.monotonic() < until:
        Position.objects.update(total=2)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before)
"""


@pytest.mark.slow
def test_open_sqlite_reader_blocks_no_writer(sent, bare_processes, tmp_path):
    url = f"sqlite:///{tmp_path}/db.sqlite3"
    with use_database("default", url, OPTIONS={"init_command": "PRAGMA journal_mode=WAL"}):
        run_command("migrate")
        Position.objects.bulk_create([Position(alias=number) for number in range(3)])
        reader = bare_processes.start_script(
            READER_SCRIPT, **build_ledger_environment(url, RecordingBackend)
        )
        wait_until(lambda: "Reading" in reader.output)
        publish_orders(range(10))
        wait_until(lambda: len(RecordingBackend.events) == 10)
        sleeps = int(
            bare_processes.start_script(
                WRITER_SCRIPT, **build_ledger_environment(url, RecordingBackend)
            ).wait_for_exit()
        )
        reader.kill()
        wait_until(lambda: not outbox.exists())
    assert sleeps < 15
    assert sorted(get_order_numbers(RecordingBackend.events)) == list(range(10))
