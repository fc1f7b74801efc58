"""Real consumers whose handlers, or whose databases, fail or are slow."""

import json
import re

import psutil
import pytest
from django.db import connection, transaction

from tests.apps.shop.models import Currency
from tests.servers import wait_until
from tests.support import parametrize_databases

pytestmark = pytest.mark.slow

LIFECYCLE_HANDLER = """
    from midaz_streaming import handler
    from midaz_streaming.consumer.registry import registry
    from tests.apps.shop.streaming import run_job

    registry.handlers.clear()
    handler("transaction.*")(run_job)
"""
SHORT_TIMEOUT = "from midaz_streaming.consumer import failures; failures.TIMEOUT_SECONDS = 2"


def build_jobs(service, count, data):
    return [
        service.build_record("job.done", index, data, subject=f"s{index}") for index in range(count)
    ]


@parametrize_databases("postgresql", "mysql")
def test_concurrency_runs_handlers_in_parallel(service):
    service.create_topics()
    service.write_records(*build_jobs(service, 16, {}))
    barrier_handler = """
        from threading import Barrier
        from midaz_streaming import handler

        barrier = Barrier(8)
        handler("job.*")(lambda event: barrier.wait(30))
    """
    service.start_script(barrier_handler, "--concurrency=8", "--idle-exit=0.5").wait_for_exit()
    assert sorted(service.effects) == sorted(service.calls) == sorted(map(str, range(16)))
    assert service.read_committed_offset() == 16


@parametrize_databases("postgresql", "sqlite")
def test_workers_share_smaller_connection_pool(service):
    service.create_topics()
    service.write_records(*build_jobs(service, 60, {"sleep": 0.01}))
    small_pool = """
        from django.db import connection

        if connection.vendor == "postgresql":
            connection.settings_dict["OPTIONS"]["pool"] = {"min_size": 2, "timeout": 600}
    """
    service.start_script(small_pool, "--concurrency=8", "--idle-exit=0.5").wait_for_exit()
    assert sorted(service.effects) == sorted(map(str, range(60)))


@pytest.mark.parametrize("concurrency", [1, 8])
def test_failing_transaction_blocks_only_its_reversals(service, tmp_path, concurrency):
    service.create_topics()
    (outage_file := tmp_path / "down").touch()

    def build_transaction_record(name, subject, **data):
        return service.build_record(f"transaction.{name}", subject, data, subject=subject)

    service.write_records(
        build_transaction_record("posted", "before"),
        build_transaction_record("posted", "original", outage_file=str(outage_file)),
        build_transaction_record("reverted", "reversal", parentTransactionId="original"),
        build_transaction_record("reverted", "second-reversal", parentTransactionId="reversal"),
        *(build_transaction_record("posted", str(number)) for number in range(20)),
    )
    consumer = service.start_script(
        LIFECYCLE_HANDLER, f"--concurrency={concurrency}", "--idle-exit=0.3"
    )
    wait_until(lambda: len(service.effects) == 21 and service.calls.count("original") > 5)
    report = wait_until(lambda: (status := service.read_status())["retrying"] and status)
    assert report["retrying"][service.group]["events"] == 1
    assert 0 < report["retrying"][service.group]["oldest_age_seconds"] < 200
    assert (report["lag"][service.group], service.read_committed_offset(), consumer.poll()) == (
        23,
        1,
        None,
    )
    outage_file.unlink()
    consumer.wait_for_exit()
    assert service.effects[21:] == ["original", "reversal", "second-reversal"]
    assert (
        service.read_committed_offset(),
        service.dead_letters,
        service.read_status()["retrying"],
    ) == (24, [], {})


def test_outage_longer_than_poll_interval_keeps_group_membership(service, tmp_path):
    service.create_topics()
    (outage_file := tmp_path / "down").touch()
    slow = service.build_record("job.done", "slow", {"sleep": 7.5})
    service.write_records(slow, *build_jobs(service, 200, {"outage_file": str(outage_file)}))
    options = {"session.timeout.ms": 6000, "max.poll.interval.ms": 6000}
    consumer = service.start_consumer(
        "--concurrency=2",
        "--idle-exit=0.5",
        STREAMING_KAFKA_OPTIONS=json.dumps(options),
        STREAMING_CONSUMER_RETRY_BACKOFF_MAX_MS=1000,
    )
    wait_until(lambda: service.effects == ["slow"])
    outage_file.unlink()
    assert "Handled 201, ignored 0 repeats, dead-lettered 0" in consumer.wait_for_exit()
    assert "MAXPOLL" not in consumer.output and consumer.output.count("Retrying") == 1
    assert (service.calls.count("slow"), service.read_committed_offset()) == (1, 201)


def test_retries_end_at_timeout_or_on_dead_letter_exception(service):
    service.create_topics()
    service.write_records(
        service.build_record("job.done", "permanent", {"fault": "permanent"}),
        service.build_record("job.done", "failing", {"fail": 999}),
        service.build_record("job.done", "next"),
    )
    service.start_script(SHORT_TIMEOUT, "--idle-exit=0.5").wait_for_exit()
    assert list(service.error_messages) == ["permanent", "failing"]
    assert service.error_messages["permanent"] == "DeadLetter: no such account"
    assert service.calls.count("permanent") == 1 < service.calls.count("failing")
    assert service.effects == ["next"]


def test_retry_receives_unmodified_payload(service):
    mutating_handler = """
        from midaz_streaming import handler
        from midaz_streaming.consumer.registry import registry
        from tests.apps.shop.streaming import record_without_parsing

        attempts = []

        def mutate_payload(event):
            event.data.pop("metadata"), event.typed.metadata.pop("order")
            attempts.append(event.id)
            assert len(attempts) == 2
            record_without_parsing(event)

        registry.handlers.clear()
        handler("transaction.posted")(mutate_payload)
    """
    service.create_topics()
    payload = {"id": "1", "metadata": {"order": "7"}}
    service.write_records(service.build_record("transaction.posted", "one", payload))
    budget = {"STREAMING_CONSUMER_RETRY_BUDGET": "1"}
    service.start_script(mutating_handler, "--idle-exit=0.5", **budget).wait_for_exit()
    assert service.effects == ["one"], service.error_messages


def test_hung_handler_is_dead_lettered_and_ends_process(service):
    service.create_topics()
    service.write_records(
        service.build_record("job.done", "hangs", {"sleep": 9999}),
        service.build_record("job.done", "next"),
    )
    assert "in run_job" in service.start_script(SHORT_TIMEOUT).wait_for_exit(1)
    assert "still running" in service.error_messages["hangs"]
    service.run_consumer()
    assert service.effects == ["next"]


def test_handler_blocked_on_database_is_not_dead_lettered(service):
    service.create_topics()
    service.write_records(service.build_record("job.done", "waits"))
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute("LOCK TABLE shop_effect")
        service.start_script(SHORT_TIMEOUT).wait_for_exit(1)
    service.run_consumer()
    assert (service.effects, service.dead_letters) == (["waits"], [])


def test_system_exit_in_handler_stops_consumer_and_keeps_event(service):
    service.create_topics()
    service.write_records(
        service.build_record("job.done", "first"),
        service.build_record("job.done", "x", {"fault": "exit"}),
    )
    service.start_consumer().wait_for_exit(3)
    assert (service.effects, service.read_committed_offset()) == (["first"], 1)


@parametrize_databases("postgresql", "mariadb", "mysql")
def test_lock_timeouts_and_deadlocks_do_not_use_retry_budget(service):
    service.create_topics()
    pair = [Currency.objects.create().pk for _ in range(2)]
    service.write_records(
        *(
            service.build_record(
                "job.done", index, {"locks": pair[:: (-1) ** index]}, subject=str(index)
            )
            for index in range(8)
        )
    )
    with transaction.atomic():
        Currency.objects.update(code="old")
        consumer = service.start_consumer(
            "--concurrency=2", "--idle-exit=0.5", STREAMING_CONSUMER_RETRY_BUDGET=0
        )
        wait_until(lambda: len(service.calls) > 3)
    assert "Handled 8, ignored 0 repeats, dead-lettered 0" in consumer.wait_for_exit()


def test_serialization_failures_do_not_use_retry_budget(service):
    service.create_topics()
    service.write_records(
        *build_jobs(service, 8, {"sleep": 0.05, "locks": [Currency.objects.create().pk]})
    )
    output = service.run_consumer(
        "--concurrency=4",
        STREAMING_CONSUMER_RETRY_BUDGET=0,
        PGOPTIONS="-c default_transaction_isolation=serializable",
    )
    assert "Handled 8, ignored 0 repeats, dead-lettered 0" in output
    assert len(service.calls) > 8


@parametrize_databases("postgresql", "mariadb", "mysql")
def test_repeated_disconnects_count_as_handler_failure(service):
    service.create_topics()
    service.write_records(
        service.build_record("job.done", "slow", {"sleep": 1.5}),
        service.build_record("job.done", "next"),
    )
    timeouts = """
        from django.db.backends.signals import connection_created
        from midaz_streaming.consumer import failures

        failures._MAX_UNCOUNTED_DISCONNECTS = 1

        def set_idle_timeout(connection, **_):
            if connection.vendor == "postgresql":
                connection.cursor().execute("SET idle_in_transaction_session_timeout = 1000")
            else:
                connection.cursor().execute("SET wait_timeout = 1")

        connection_created.connect(set_idle_timeout)
    """
    service.start_script(
        timeouts, "--idle-exit=0.5", STREAMING_CONSUMER_RETRY_BUDGET=0
    ).wait_for_exit()
    assert "The database ended the handler's connection 2 times" in service.error_messages["slow"]
    assert service.effects == ["next"]


def test_outage_of_second_database_pauses_consumer(service, postgresql):
    service.create_topics()
    service.write_records(service.build_record("job.done", "delayed"))
    name = service.stream.source.replace("-", "_")
    other = f"""
        from django.db import connections
        from midaz_streaming import handler

        connections.settings["other"] = connections.settings["default"] | {{"NAME": "{name}"}}
        handler("job.*")(lambda event: connections["other"].cursor().execute("SELECT 1"))

        from midaz_streaming.consumer import failures
        failures._MAX_UNCOUNTED_DISCONNECTS = 0
    """
    consumer = service.start_script(other, "--idle-exit=0.5", STREAMING_CONSUMER_RETRY_BUDGET=0)
    wait_until(lambda: len(service.calls) > 1)
    postgresql.create(name)
    assert "Paused until the database works" in consumer.wait_for_exit()
    assert (service.effects, service.dead_letters) == (["delayed"], [])


PRINT_PEAK_MEMORY = """
    import atexit, pathlib
    atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text()))
"""


@pytest.mark.skipif(not psutil.LINUX, reason="Reads the peak from /proc")
@pytest.mark.parametrize("key", ["job.done", "bulk.item"])
def test_large_records_use_bounded_memory(service, key):
    service.create_topics(config={"max.message.bytes": "2000000"})
    large = service.build_record(key, "", {"rows": [{"a": 1}] * 100_000})["value"]
    service.write_records(
        *(service.build_record(key, index) | {"value": large} for index in range(100))
    )
    output = service.start_script(PRINT_PEAK_MEMORY, "--idle-exit=0.7").wait_for_exit()
    assert len(service.effects) == 100
    assert int(re.search(r"VmHWM:\s*(\d+) kB", output)[1]) < 300_000


def test_fetching_pauses_while_buffer_is_full(service, tmp_path):
    service.create_topics()
    (outage_file := tmp_path / "down").touch()
    service.write_records(
        service.build_record("job.done", "stuck", {"outage_file": str(outage_file)}),
        *(service.build_record("job.done", index, {"pad": "x" * 500_000}) for index in range(100)),
        service.build_record("job.done", "other", subject="other"),
    )
    options = {"session.timeout.ms": 6000, "max.poll.interval.ms": 6000}
    consumer = service.start_consumer(
        "--idle-exit=2",
        STREAMING_KAFKA_OPTIONS=json.dumps(options),
        STREAMING_CONSUMER_RETRY_BACKOFF_INITIAL_MS=1000,
        STREAMING_CONSUMER_RETRY_BACKOFF_MAX_MS=1000,
    )
    wait_until(lambda: len(service.calls) > 8)
    assert set(service.calls) == {"stuck"}
    outage_file.unlink()
    assert "Handled 102, ignored 0 repeats" in consumer.wait_for_exit()
    assert "MAXPOLL" not in consumer.output
    assert [index for index in service.effects if index != "other"][1:] == list(
        map(str, range(100))
    )
