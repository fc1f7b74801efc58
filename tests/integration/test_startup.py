"""Real servers and workers, started as users start them."""

import json
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.error import HTTPError, URLError
from urllib.request import Request, urlopen

import pytest

from tests.processes import ROOT
from tests.servers import find_free_port, wait_until

pytestmark = pytest.mark.slow
NO_BROKERS = {"STREAMING_ENABLED": "true", "STREAMING_CLOUDEVENTS_SOURCE": "ledger"}
TRANSFER = {"source": "@a", "destination": "@b", "amount": "10.50"}


def build_gunicorn_arguments(port, *options):
    return "-m", "gunicorn", "testproject.wsgi", "--bind", f"127.0.0.1:{port}", *options


def build_uvicorn_arguments(port):
    return "-m", "uvicorn", "testproject.asgi:application", "--port", port


def send_request(port, path, body=None):
    request = Request(
        f"http://127.0.0.1:{port}{path}", None if body is None else json.dumps(body).encode()
    )
    try:
        with urlopen(request, timeout=30) as response:
            return json.load(response)
    except HTTPError as error:
        return error.code
    except URLError, ConnectionError:
        return None


def wait_for_manifest(port):
    return wait_until(lambda: send_request(port, "/v1/streaming/manifest"))


@pytest.mark.parametrize(
    "arguments",
    [
        ("-m", "django", "check"),
        ("-m", "django", "migrate"),
        build_gunicorn_arguments(0),
        build_uvicorn_arguments(0),
        ("-m", "celery", "-A", "tests.apps.shop.celery", "worker"),
    ],
    ids=lambda arguments: " ".join(arguments[1:3]),
)
def test_enabled_without_brokers_refuses_to_start(bare_processes, arguments):
    process = bare_processes.start_python(*arguments, **NO_BROKERS)
    assert process.wait(30) != 0
    assert "midaz_streaming.E002" in process.output
    assert "Set STREAMING_BROKERS" in process.output


def test_help_command_works_when_enabled_without_brokers(bare_processes):
    assert "streaming_relay" in bare_processes.start_command("help", **NO_BROKERS).wait_for_exit()


def test_start_up_contacts_no_broker(bare_processes):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        bare_processes.start_script(
            "import time; time.sleep(1)",
            **NO_BROKERS,
            STREAMING_BROKERS=f"127.0.0.1:{listener.getsockname()[1]}",
        ).wait_for_exit()
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_disabled_adds_no_query_thread_or_wrapper(bare_processes, database):
    output = bare_processes.start_script(
        """
        import sys, threading
        from django.db import connection, models
        from django.test.utils import CaptureQueriesContext
        with CaptureQueriesContext(connection) as queries:
            Transaction.objects.create(status="APPROVED", amount=1)
            Transaction.objects.update(status="CANCELED")
            publish("order.placed", {})
        wrapped = hasattr(models.Model.save_base, "__wrapped__")
        print(len(queries), threading.active_count(), wrapped, "confluent_kafka" in sys.modules)
        """,
        DATABASE_URL=database,
    ).wait_for_exit()
    assert output == "2 1 False False\n"


def test_ledger_under_preloaded_gunicorn_publishes_each_event(processes, stream):
    server = processes.start_python(
        *build_gunicorn_arguments(port := find_free_port(), "--preload", "--workers", "2")
    )
    assert wait_for_manifest(port)["topic"] == stream.topic
    posted = send_request(port, "/transactions", TRANSFER | {"fee": 0.25})["id"]
    committed, canceled = (
        send_request(port, "/transactions/hold", TRANSFER)["id"] for _ in range(2)
    )
    send_request(port, f"/transactions/{committed}/commit", {})
    send_request(port, f"/transactions/{canceled}/cancel", {})
    reversal = send_request(port, f"/transactions/{posted}/revert", {})["id"]
    balance = send_request(port, "/balances/@a", {"allow_sending": False})["id"]
    invalid_requests = [
        ("/transactions", TRANSFER),
        (f"/transactions/{canceled}/commit", {}),
        ("/transactions", {"amount": "x"}),
    ]
    assert [send_request(port, *request) for request in invalid_requests] == [409, 409, 400]
    stream.wait_for(6)
    server.stop()
    assert sorted(record.summary for record in stream.read()) == [
        ("applied", posted),
        ("canceled", canceled),
        ("committed", committed),
        ("config_changed", balance),
        ("posted", posted),
        ("reverted", reversal),
    ]


@pytest.mark.parametrize("outbox", ["true", "false"])
def test_children_forked_after_an_event_publish_theirs_once(processes, stream, outbox):
    processes.start_script(
        """
        import multiprocessing
        from django.db import connections

        def create_rows(count):
            for _ in range(count):
                Transaction.objects.create(status="APPROVED", amount=1)

        create_rows(1)
        flush()
        connections.close_all()
        fork = multiprocessing.get_context("fork")
        children = [fork.Process(target=create_rows, args=[10]) for _ in range(2)]
        [child.start() for child in children]
        [child.join() for child in children]
        assert [child.exitcode for child in children] == [0, 0]
        """,
        STREAMING_OUTBOX=outbox,
    ).wait_for_exit(seconds=20)
    assert len(stream.read()) == len({record.id for record in stream.read()}) == 21


def test_gunicorn_workers_publish_after_an_event_in_the_master(processes, stream, tmp_path):
    (tmp_path / "hooks.py").write_text(
        "def create_rows(count):\n"
        "    from django.db import connections\n"
        "    from testproject.ledger.models import Transaction\n"
        "    from midaz_streaming import unit_of_work\n"
        "    with unit_of_work():\n"
        "        [Transaction.objects.create(status='APPROVED', amount=1) for _ in range(count)]\n"
        "    connections.close_all()\n"
        "when_ready = lambda server: create_rows(1)\n"
        "post_worker_init = lambda worker: create_rows(10)\n"
    )
    server = processes.start_python(
        *build_gunicorn_arguments(
            find_free_port(), "--preload", "--workers", "2", "--config", tmp_path / "hooks.py"
        )
    )
    stream.wait_for(21)
    server.stop()
    assert len(stream.read()) == 21


def test_celery_prefork_children_flush_at_best_effort(processes, stream, tmp_path):
    # With this linger, only a flush at shutdown sends anything in time.
    env = {
        "CELERY_DIRECTORY": tmp_path,
        "STREAMING_OUTBOX": "false",
        "STREAMING_BATCH_LINGER_MS": 25_000,
    }
    worker = processes.start_python(
        "-m",
        "celery",
        "-A",
        "tests.apps.shop.celery",
        "worker",
        "--concurrency=2",
        "--loglevel=info",
        "--without-mingle",
        **env,
    )
    processes.start_script(
        "from tests.apps.shop.celery import write_transactions as task; "
        "task.delay(10); task.delay(10)",
        **env,
    ).wait_for_exit()
    wait_until(lambda: worker.output.count("succeeded") == 2)
    worker.stop()
    assert len(stream.read()) == 21


def test_uvicorn_flushes_on_sigterm(processes, stream):
    server = processes.start_python(
        *build_uvicorn_arguments(port := find_free_port()),
        STREAMING_OUTBOX="false",
        STREAMING_BATCH_LINGER_MS=25_000,
    )
    wait_for_manifest(port)
    posted = send_request(port, "/transactions", TRANSFER)["id"]
    server.terminate()
    server.wait(15)
    assert [record.summary for record in stream.read()] == [("posted", posted)]


def test_a_gevent_worker_does_not_wait_for_a_stalled_broker(processes):
    with socket.create_server(("127.0.0.1", 0)) as stalled:
        address = f"127.0.0.1:{stalled.getsockname()[1]}"
        processes.start_python(
            *build_gunicorn_arguments(port := find_free_port(), "--worker-class", "gevent"),
            STREAMING_BROKERS=address,
        )
        wait_for_manifest(port)
        started = time.monotonic()
        with ThreadPoolExecutor(50) as pool:
            bodies = [
                TRANSFER | {"source": f"@a{number}", "destination": f"@b{number}"}
                for number in range(50)
            ]
            responses = list(
                pool.map(lambda body: send_request(port, "/transactions", body), bodies)
            )
        assert [response["status"] for response in responses] == ["APPROVED"] * 50
        assert time.monotonic() - started < 5  # Any wait for the broker is at least this long.


def test_demo_prints_each_kind_of_event(bare_processes):
    output = bare_processes.start_python("-m", "testproject.demo").wait_for_exit()
    for expected_text in (
        "transaction.posted",
        "transaction.reverted",
        "transaction.committed",
        "transaction.canceled",
        "holder.created",
        "account.updated",
        "fee_charge.applied",
        "no event",
        "ignored as a duplicate",
    ):
        assert expected_text in output


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_works_in_a_new_project_without_extras(bare_processes, stream, tmp_path, source):
    def run_program(*arguments, **env):
        env = {
            name: value
            for name, value in bare_processes.env.items()
            if name not in ("PYTHONPATH", "DJANGO_SETTINGS_MODULE")
        } | env
        result = subprocess.run(arguments, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    uv, python = (sys.executable, "-m", "uv"), tmp_path / "env/bin/python"
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run_program(*uv, "build", "--wheel", "--out-dir", "dist", ROOT)
        [package] = tmp_path.glob("dist/*.whl")
    run_program(*uv, "venv", "--python", sys.executable, "env")
    run_program(*uv, "pip", "install", "--python", python, package)
    run_program(python, "-m", "django", "startproject", "site_", ".")
    (tmp_path / "pay").mkdir()
    (tmp_path / "pay/models.py").write_text(
        "from django.db import models\n"
        "class Payment(models.Model):\n"
        "    status = models.CharField(max_length=9)\n"
        "    amount = models.DecimalField(max_digits=9, decimal_places=2)\n"
    )
    with (tmp_path / "site_/settings.py").open("a") as settings:
        settings.write(
            'INSTALLED_APPS += ["midaz_streaming", "pay"]\n'
            'STREAMING_TRANSACTION_MODEL = "pay.Payment"\n'
            'STREAMING_TRANSACTION_FIELDS = {"parentTransactionId": None, "assetCode": None, '
            '"operations": None}\n'
        )
    run_program(python, "manage.py", "makemigrations", "pay", **stream.settings)
    run_program(python, "manage.py", "migrate", **stream.settings)
    run_program(
        python,
        "manage.py",
        "shell",
        "-c",
        "Payment.objects.create(status='approved', amount='7.50')",
        **stream.settings,
    )
    [record] = stream.read()
    assert (record.summary, record.data["amount"]) == (("posted", "1"), "7.5")
    assert "Nothing needs attention" in run_program(
        python, "manage.py", "streaming_status", **stream.settings
    )
    assert "No difference" in run_program(python, "manage.py", "streaming_audit", **stream.settings)
    assert list(tmp_path.glob("env/lib/*/site-packages/midaz_streaming/py.typed"))
    shutil.rmtree(tmp_path / "env")
