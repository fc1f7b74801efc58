"""Best effort in the workers of a `multiprocessing.Pool`, which end without running `atexit`."""

import re

import pytest

from tests.integration.outbox.support import get_order_numbers
from tests.servers import find_free_port

pytestmark = pytest.mark.slow
PROGRAM = """\
import multiprocessing, sys
import django; django.setup()
from midaz_streaming import publish

def publish_order(number):
    publish("order.placed", {"n": number})

if __name__ == "__main__":
    pool = multiprocessing.get_context(sys.argv[1]).Pool(2)
    pool.map(publish_order, range(10), chunksize=1)
    getattr(pool, sys.argv[2])()
    pool.join()
"""


@pytest.fixture
def run_pool(processes, tmp_path):
    (program := tmp_path / "pool.py").write_text(PROGRAM)
    return lambda *arguments, **env: processes.start_python(
        program, *arguments, STREAMING_OUTBOX="false", **env
    ).wait_for_exit(seconds=60)


# `with Pool()` ends with `terminate`.
with_each_exit = pytest.mark.parametrize(
    ("start", "end"), [("fork", "close"), ("fork", "terminate"), ("spawn", "terminate")]
)


@with_each_exit
def test_pool_worker_events_are_delivered(run_pool, stream, kafka, start, end):
    kafka.create_topic(stream.topic)
    assert "Dropped" not in run_pool(start, end)
    assert sorted(get_order_numbers(stream.read())) == list(range(10))


@with_each_exit
def test_pool_worker_logs_each_drop_during_outage(run_pool, start, end):
    output = run_pool(
        start, end, STREAMING_BROKERS=f"127.0.0.1:{find_free_port()}", STREAMING_CLOSE_TIMEOUT_S=1
    )
    assert len(set(re.findall(r"Dropped order\.placed ([\w-]+)", output))) == 10, output


def test_worker_that_never_runs_signal_handlers_is_flushed_and_terminated(processes, stream, kafka):
    program = """
import ctypes, multiprocessing, time
import django; django.setup()
from midaz_streaming import publish

def publish_and_block(is_published):
    publish("order.placed", {"n": 0})
    mutex, libc = ctypes.create_string_buffer(64), ctypes.CDLL(None)
    libc.pthread_mutex_lock(mutex)
    is_published.set()
    libc.pthread_mutex_lock(mutex)  # No signal interrupts this call.

context = multiprocessing.get_context("fork")
is_published = context.Event()
worker = context.Process(target=publish_and_block, args=[is_published], daemon=True)
worker.start()
is_published.wait()
time.sleep(0.05)
worker.terminate()
worker.join(20)
print("exit code", worker.exitcode)
worker.kill()
"""
    kafka.create_topic(stream.topic)
    output = processes.start_python("-c", program, STREAMING_OUTBOX="false").wait_for_exit()
    assert "exit code 143" in output
    assert get_order_numbers(stream.read()) == [0]
