"""A row and its related rows that are saved without `atomic()` give one complete event."""

import asyncio
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Event

import pytest
from asgiref.sync import sync_to_async
from django.core.handlers.asgi import ASGIHandler
from django.db import connections, transaction
from django.db.models import F, Q
from django.test import Client

from midaz_streaming import tenant, testing, unit_of_work
from midaz_streaming.capture import drafts
from midaz_streaming.models import OutboxEvent
from midaz_streaming.outbox import process
from testproject.ledger.models import Transaction
from tests import wire
from tests.apps import tasks
from tests.apps.shop.models import Invoice
from tests.apps.urls import JOB
from tests.integration.mapping.conftest import track  # noqa: F401
from tests.processes import Processes
from tests.recorder import RecordingBackend
from tests.servers import wait_until
from tests.support import (
    create_transaction,
    parametrize_databases,
    run_command,
    run_concurrently,
    summarize_event,
)
from tests.writes import (
    CHANGES,
    INSERTS,
    create_operations,
    execute_sql,
    get_operation_amounts,
    list_park_reasons,
    on_each_vendor,
    parametrize_write_methods,
    prepare_approval,
    with_all_write_methods,
)

pytestmark = pytest.mark.urls("tests.apps.urls")

INVOICE_FIELDS = {"total": "total", "state": "state", "roles": "items__role"}
TRACK_INVOICE = f"""
from django.db.models import Q
from midaz_streaming import track
from tests.apps.shop.models import Invoice
fields = {INVOICE_FIELDS}
"""
KILL_PROCESS = "\nimport os, signal; os.kill(os.getpid(), signal.SIGKILL)"
with_and_without_outbox = pytest.mark.parametrize("outbox", [True, False])


def run_in_request(job):
    Client().get("/", **{JOB: job})


async def run_in_asgi_request(job):
    scope = {"type": "http", "method": "GET", "path": "/async", JOB: job}
    requests, responses = asyncio.Queue(), asyncio.Queue()
    requests.put_nowait({"type": "http.request"})
    await ASGIHandler()(scope, requests.get, responses.put)
    assert responses.get_nowait()["status"] == 200


def wait_for_events(count, timeout=30):
    """Wait without `flush()`, which would end the unit of work."""
    wait_until(lambda: len(RecordingBackend.events) >= count, timeout)
    return list(RecordingBackend.events)


def wait_for_amounts(count=1):
    return [get_operation_amounts(event) for event in wait_for_events(count)]


def create_payment(pause_seconds=0):
    row = create_transaction()
    create_operations(row, 1)
    time.sleep(pause_seconds)
    create_operations(row, 2)


def expire_drafts():
    execute_sql("UPDATE midaz_streaming_outboxevent SET created = created - 11000")


@pytest.fixture
def writers(sent, database):
    """Start other processes that share the outbox. This process holds the poller lease."""
    process.start_polling()
    wait_until(lambda: execute_sql("SELECT 1 FROM midaz_streaming_lease"))
    with Processes(
        DATABASE_URL=database,
        STREAMING_ENABLED="true",
        STREAMING_CLOUDEVENTS_SOURCE="ledger",
        STREAMING_BACKEND="tests.recorder.RecordingBackend",
    ) as processes:
        yield processes


@pytest.fixture
def tracked_invoice(sent, track):  # noqa: F811
    facts = {"paid": Q(state="paid")}
    track(Invoice, "invoice", fields=INVOICE_FIELDS, facts=facts)


# Requests, tasks and blocks


@on_each_vendor
def test_each_write_method_in_request_includes_later_operations(sent):
    def write_rows():
        for payment in payments:
            payment.write()
            create_operations(payment.row, 1, 2)

    payments = [prepare_approval(method) for method in (*INSERTS, *CHANGES)]
    run_in_request(write_rows)
    assert wait_for_amounts(9) == [[1, 2]] * 9
    assert sorted(sent.summaries) == sorted(payment.summary for payment in payments)
    assert not OutboxEvent.objects.exists()


@with_all_write_methods
def test_flush_finalizes_drafts_of_caller(sent, way):
    payment = prepare_approval(way)
    payment.write()
    create_operations(payment.row, 1, 2)
    sent.wait()
    create_operations(payment.row, 3)
    assert [get_operation_amounts(event) for event in sent.events] == [[1, 2]]


@parametrize_write_methods("create", "save")
def test_draft_has_last_values_of_request_and_keeps_own_status(sent, way):
    def write_rows():
        with tenant("acme"):
            payment.write()
        create_operations(payment.row, 1, 2)
        Transaction.objects.update(amount=3, status="CANCELED")

    payment = prepare_approval(way)
    run_in_request(write_rows)
    assert sent.summaries == [payment.summary, summarize_event("canceled", payment.row)]
    assert [
        (
            event.data["status"]["code"],
            event.data["amount"],
            get_operation_amounts(event),
            event.tenant_id,
        )
        for event in sent.events
    ] == [("APPROVED", "3", [1, 2], "acme"), ("CANCELED", "3", [1, 2], "default")]


@on_each_vendor
def test_later_atomic_block_is_sent_after_draft(sent):
    def write_rows():
        row = create_transaction()
        with transaction.atomic():
            create_operations(row, 1, 2)
            create_transaction(parent_transaction=row)
        time.sleep(0.2)

    run_in_request(write_rows)
    assert sent.names == ["posted", "reverted"]
    assert get_operation_amounts(sent.events[0]) == [1, 2]


def test_failing_request_publishes_stored_operations(sent):
    def write_rows():
        create_operations(create_transaction(), 1)
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        run_in_request(write_rows)
    assert wait_for_amounts() == [[1]]


@on_each_vendor
def test_row_deleted_by_own_request_keeps_event(sent):
    run_in_request(lambda: create_transaction(amount=5).delete())
    assert [(event.key, event.data["amount"]) for event in sent.events] == [
        ("transaction.posted", "5")
    ]
    assert list_park_reasons() == []


def test_payload_hook_receives_later_operations(sent, configure):
    configure(STREAMING_PAYLOAD_HOOK=lambda payload: {"first": payload["operations"][0]["amount"]})
    run_in_request(create_payment)
    assert [event.data for event in sent.events] == [{"first": {"value": "1"}}]


def test_event_that_is_no_draft_is_sent_before_request_ends(sent, configure):
    def write_rows():
        with transaction.atomic():
            create_payment()
        assert wait_for_amounts() == [[1, 2]]

    run_in_request(write_rows)
    configure(STREAMING_TRANSACTION_FIELDS={"operations": None})
    run_in_request(lambda: (create_transaction(), wait_for_events(2)))


def test_end_of_request_leaves_drafts_of_other_request(sent):
    def run_slow_job():
        row = create_transaction()
        has_written.set()
        assert has_other_ended.wait(30)
        create_operations(row, 1, 2)

    def run_quick_request():
        assert has_written.wait(30)
        run_in_request(create_payment)
        wait_for_events(1)
        has_other_ended.set()

    has_written, has_other_ended = Event(), Event()
    run_concurrently(lambda: run_in_request(run_slow_job), run_quick_request)
    assert wait_for_amounts(2) == [[1, 2]] * 2


def test_eager_task_joins_unit_of_request(sent):
    def write_rows():
        row = create_transaction()
        tasks.write_payment.apply(throw=True)
        create_operations(row, 1, 2)

    run_in_request(write_rows)
    assert wait_for_amounts(2) == [[1, 2]] * 2


def test_eager_task_leaves_drafts_of_script(sent):
    row = create_transaction()
    tasks.write_payment.apply(args=[0.2], throw=True)
    create_operations(row, 1, 2)
    assert [get_operation_amounts(event) for event in sent.events] == [[1, 2]] * 2


@with_and_without_outbox
def test_unit_of_work_finalizes_only_own_drafts_on_exit(sent, configure, outbox):
    configure(STREAMING_OUTBOX=outbox)
    with unit_of_work():
        outer = create_transaction()
        with pytest.raises(ZeroDivisionError), unit_of_work():
            inner = create_transaction()
            raise ZeroDivisionError
        assert [event.subject for event in wait_for_events(1)] == [str(inner.pk)]
        create_operations(outer, 1, 2)
    assert wait_for_amounts(2) == [[], [1, 2]]


@pytest.mark.parametrize("decorate", [unit_of_work, unit_of_work()], ids=["bare", "called"])
def test_unit_of_work_decorates_functions_and_coroutines(sent, decorate):
    @decorate
    async def create_in_coroutine():
        await sync_to_async(create_transaction)()
        await sync_to_async(connections.close_all)()

    decorate(create_transaction)()
    asyncio.run(create_in_coroutine())
    assert wait_for_amounts(2) == [[], []]


def test_capture_with_real_commits_includes_later_operations(database):
    with testing.capture() as published:
        create_payment()
    assert [get_operation_amounts(event) for event in published] == [[1, 2]]


@pytest.mark.slow
@parametrize_databases("postgresql", "sqlite")
def test_pause_before_operations_loses_none_in_any_kind_of_thread(sent):
    def call_and_disconnect(function, *args):
        try:
            return function(*args)
        finally:
            connections.close_all()

    async def save_with_pauses(call):
        row = await call(call_and_disconnect, create_transaction)
        await asyncio.sleep(2.5)
        await call(call_and_disconnect, create_operations, row, 1, 2)

    async def run_all():
        calls = [
            lambda function, *args: sync_to_async(function)(*args),
            lambda function, *args: sync_to_async(function, thread_sensitive=False)(*args),
            asyncio.to_thread,
            # A pool doesn't copy the context, so its threads are scripts.
            partial(asyncio.get_running_loop().run_in_executor, pool),
        ]
        await asyncio.gather(
            *(run_in_asgi_request(partial(save_with_pauses, call)) for call in calls),
            asyncio.to_thread(call_and_disconnect, run_in_request, lambda: create_payment(2.5)),
        )

    with ThreadPoolExecutor(1) as pool:
        asyncio.run(run_all())
        assert wait_for_amounts(5) == [[1, 2]] * 5


@pytest.mark.slow
@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_pause_in_celery_task_loses_no_operation(processes, stream, tmp_path, pool):
    options = f"--pool={pool}", "--concurrency=1", "--without-mingle"
    processes.start_python(
        "-m", "celery", "-A", tasks.__name__, "worker", *options, CELERY_DIRECTORY=tmp_path
    )
    processes.start_script(
        "from tests.apps.tasks import write_payment; write_payment.delay(3)",
        CELERY_DIRECTORY=tmp_path,
    ).wait_for_exit()
    # The worker writes a transaction without operations as it starts.
    assert sorted(map(get_operation_amounts, stream.wait_for(2, 60))) == [[], [1, 2]]


# Changes to the row of a draft


@on_each_vendor
@pytest.mark.parametrize("change", ["cancel", "delete"])
def test_change_by_other_connection_is_not_in_draft(sent, change):
    def cancel():
        with transaction.atomic():
            Transaction.objects.update(status="CANCELED", amount=0, description="canceled")
            Transaction.objects.get().operations.create(amount=9, type="RELEASE")

    def write_rows():
        row = create_transaction()
        row.operations.create(amount=1, type="DEBIT")
        row.operations.create(amount=1, type="CREDIT")
        Transaction.objects.update(amount=7)
        run_concurrently(cancel if change == "cancel" else Transaction.objects.all().delete)

    run_in_request(write_rows)
    assert sent.names == (["posted", "canceled"] if change == "cancel" else ["posted"])
    posted = sent.events[0]
    assert (posted.data["status"]["code"], posted.data["amount"]) == ("APPROVED", "7")
    assert "description" not in posted.data
    assert get_operation_amounts(posted) == [1, 1]


@with_and_without_outbox
def test_operation_saved_after_concurrent_cancel_is_in_draft(sent, configure, outbox):
    configure(STREAMING_OUTBOX=outbox)
    with unit_of_work():
        row = create_transaction(amount=3)
        create_operations(row, 1)
        run_concurrently(lambda: Transaction.objects.update(status="CANCELED", amount=0))
        create_operations(row, 2)
    [posted] = [event for event in sent.events if event.key == "transaction.posted"]
    assert (posted.data["amount"], get_operation_amounts(posted)) == ("3", [1, 2])


@pytest.mark.parametrize("is_original_first", [True, False])
def test_parent_set_later_gives_reverted_after_parked_original(sent, is_original_first):
    def create_original():
        with tenant(""), transaction.atomic():
            return create_transaction()

    with unit_of_work():
        original = create_original() if is_original_first else None
        reversal = create_transaction()
        original = original or create_original()
        reversal.parent_transaction = original
        reversal.save(update_fields=["parent_transaction"])
    assert sent.events == []
    run_command("streaming_requeue", "--tenant", "default")
    wait_for_events(2)
    assert sent.summaries == [
        summarize_event("posted", original),
        summarize_event("reverted", reversal),
    ]
    assert sent.events[1].data["parentTransactionId"] == str(original.pk)


@with_and_without_outbox
def test_entity_draft_keeps_values_of_own_commit(sent, configure, tracked_invoice, outbox):
    configure(STREAMING_OUTBOX=outbox)
    with unit_of_work():
        invoice = Invoice.objects.create(state="paid")
        invoice.items.create(role="payer")
        invoice.state = "canceled"
        invoice.save()
    assert [(event.key, event.data["state"], event.data["roles"]) for event in sent.events] == [
        ("invoice.created", "paid", ["payer"]),
        ("invoice.paid", "paid", ["payer"]),
        ("invoice.updated", "canceled", ["payer"]),
    ]


@on_each_vendor
def test_nested_create_gives_one_created(sent, tracked_invoice):
    with unit_of_work():
        invoice = Invoice.objects.create()
        for role in ("payer", "payee"):
            invoice.items.create(role=role)
    assert [(event.key, event.data["roles"]) for event in sent.events] == [
        ("invoice.created", ["payer", "payee"])
    ]


def test_drafts_of_two_majors_keep_own_version_and_hook(sent, track):  # noqa: F811
    def count_roles(payload):
        return {"count": len(payload["roles"])}

    track(Invoice, "invoice", fields=INVOICE_FIELDS)
    track(
        Invoice, "invoice", fields=INVOICE_FIELDS, schema_version="2.1.0", payload_hook=count_roles
    )
    with unit_of_work():
        Invoice.objects.create().items.create(role="payer")
    first, second = sent.events
    assert (first.schema_version, first.data["roles"]) == ("1.0.0", ["payer"])
    assert (second.schema_version, second.data) == ("2.1.0", {"count": 1})


@with_and_without_outbox
def test_list_change_after_own_atomic_update_gives_updated(
    sent, configure, tracked_invoice, outbox
):
    configure(STREAMING_OUTBOX=outbox)
    with unit_of_work():
        invoice = Invoice.objects.create()
        with transaction.atomic():
            Invoice.objects.update(total=5)
        invoice.items.create(role="payer")
    assert sent.names == ["created", "updated", "updated"]
    assert sent.events[-1].data["roles"] == ["payer"]


def test_list_change_after_event_of_other_writer_gives_updated(sent, tracked_invoice):
    with unit_of_work():
        invoice = Invoice.objects.create()
        run_concurrently(transaction.atomic(lambda: Invoice.objects.update(total=5)))
        invoice.items.create(role="payer")
    assert sent.names == ["created", "updated", "updated"]
    assert (sent.events[-1].data["total"], sent.events[-1].data["roles"]) == ("5", ["payer"])


# Scripts


@pytest.mark.slow
@on_each_vendor
def test_script_draft_is_sent_when_operations_stop_arriving(sent):
    row = create_transaction()
    for _ in range(40):
        create_operations(row, 1)
        time.sleep(0.06)
    assert wait_for_amounts() == [[1] * 40]


@pytest.mark.slow
@with_and_without_outbox
def test_incomplete_script_draft_waits_until_balanced_or_timeout(
    sent, configure, monkeypatch, outbox
):
    configure(STREAMING_OUTBOX=outbox)
    rows = [create_transaction() for _ in range(3)]
    rows[0].operations.create(amount=2, type="DEBIT")
    time.sleep(2.5)
    assert RecordingBackend.events == []
    rows[0].operations.create(amount=2, type="CREDIT")
    create_operations(rows[1], 1)
    assert sorted(wait_for_amounts(2)) == [[1], [2, 2]]
    monkeypatch.setattr(drafts, "MAX_SCRIPT_DRAFT_SECONDS", 3)
    assert wait_for_amounts(3)[2] == []


@pytest.mark.slow
def test_entity_saved_without_pause_sends_each_total_promptly(sent, tracked_invoice):
    invoice = Invoice.objects.create()
    while len(RecordingBackend.events) < 3:
        assert invoice.total < 50, "no event was sent within 10 seconds"
        invoice.total += 1
        invoice.save()
        time.sleep(0.2)
    assert [int(event.data["total"]) for event in sent.events] == list(range(invoice.total + 1))


@pytest.mark.slow
def test_slow_nested_create_in_script_gives_no_updated(sent, tracked_invoice):
    invoice = Invoice.objects.create(state="paid")
    for _ in range(5):
        time.sleep(0.3)
        invoice.items.create(role="payer")
    wait_for_events(2)
    assert [(event.key, len(event.data["roles"])) for event in sent.events] == [
        ("invoice.created", 5),
        ("invoice.paid", 5),
    ]


def test_draft_of_exited_thread_is_sent(sent):
    run_concurrently(create_payment)
    assert wait_for_amounts() == [[1, 2]]


@pytest.mark.slow
def test_exit_of_script_finalizes_drafts(processes, stream):
    processes.start_script(
        "from tests.apps.tasks import write_payment; write_payment()"
    ).wait_for_exit()
    assert [get_operation_amounts(record) for record in stream.read()] == [[1, 2]]


# Heartbeats


@pytest.mark.slow
def test_heartbeat_protects_drafts_of_long_request_and_script(kafka_stream, processes):
    def create_in_script():
        row = create_transaction()
        time.sleep(18)
        create_operations(row, 1, 2)

    processes.start_command("streaming_relay")
    run_concurrently(lambda: run_in_request(lambda: create_payment(18)), create_in_script)
    records = wire.deduplicate_records(kafka_stream.wait_for(2))
    assert [get_operation_amounts(record) for record in records] == [[1, 2]] * 2


@pytest.mark.slow
def test_lease_in_format_of_release_0_2_0_protects_draft(sent):
    due = 2**62 + 7
    with unit_of_work():
        row = create_transaction()
        execute_sql(
            "INSERT INTO midaz_streaming_lease (name, holder, expires) VALUES (%s, 'old', %s)",
            [f"open:{due}", 2**60],
        )
        execute_sql("UPDATE midaz_streaming_outboxevent SET due = %s, opens = true", [due])
    expire_drafts()
    time.sleep(2)
    create_operations(row, 1, 2)
    execute_sql("DELETE FROM midaz_streaming_lease WHERE holder = 'old'")
    assert wait_for_amounts() == [[1, 2]]


@pytest.mark.slow
def test_slow_writer_clock_does_not_expire_draft(writers):
    script = """
import time
read_time, read_time_ns = time.time, time.time_ns
time.time, time.time_ns = lambda: read_time() - 15, lambda: read_time_ns() - 15 * 10**9
import django; django.setup()
from midaz_streaming import flush
from tests.apps.tasks import write_payment
from tests.recorder import RecordingBackend
write_payment.apply([2.5], throw=True)
flush()
print("operations:", [len(event.data["operations"]) for event in RecordingBackend.events])
"""
    assert "operations: [2]" in writers.start_python("-c", script).wait_for_exit()
    assert RecordingBackend.events == []


@pytest.mark.slow
@parametrize_databases("postgresql", "mysql")
def test_relay_once_finalizes_draft_of_killed_script(processes, stream):
    script = 'Transaction.objects.create(status="APPROVED", amount=3).operations.create(amount=1)'
    processes.start_script(script + KILL_PROCESS).wait_for_exit(-signal.SIGKILL)
    processes.start_command("streaming_relay", "--once").wait_for_exit()
    [record] = stream.read()
    assert record.summary == summarize_event("posted", Transaction.objects.get())
    assert get_operation_amounts(record) == [1]
    assert not OutboxEvent.objects.exists()


@pytest.mark.slow
@parametrize_databases("postgresql", "mysql", "sqlite")
def test_relay_once_leaves_row_behind_draft_of_running_process(processes, kafka_stream):
    with unit_of_work():
        row = create_transaction()
        with transaction.atomic():
            Transaction.objects.update(status="CANCELED")
        find_heartbeat = "SELECT 1 FROM midaz_streaming_lease WHERE name LIKE %s"
        wait_until(lambda: execute_sql(find_heartbeat, ["open:%"]))
        relay = processes.start_command("streaming_relay", "--once", "--timeout", "3")
        assert "2 left to running processes" in relay.wait_for_exit()
        assert OutboxEvent.objects.count() == 2
    records = wire.deduplicate_records(kafka_stream.wait_for(2))
    expected = [summarize_event("posted", row), summarize_event("canceled", row)]
    assert [record.summary for record in records] == expected


@pytest.mark.slow
def test_expired_drafts_keep_keys_of_newer_mapping_while_rows_change(tracked_invoice, writers):
    script = f"""{TRACK_INVOICE}
from django.test import override_settings
from django.db.models import Value
override_settings(
    STREAMING_TRANSACTION_FIELDS={{"routeId": Value("new")}},
    STREAMING_OPERATION_FIELDS={{"routeCode": Value("new")}},
).enable()
track(Invoice, "invoice", fields=fields | {{"note": "note"}})
Invoice.objects.create(note="new").items.create(role="payer")
row = Transaction.objects.create(status="PENDING", amount=3)
row.operations.create(amount=1)
Transaction.objects.update(status="APPROVED")
row.operations.create(amount=2)
"""
    writers.start_script(script + KILL_PROCESS).wait_for_exit(-signal.SIGKILL)
    expire_drafts()

    def update_rows_and_find_events():
        Invoice.objects.update(total=F("total") + 1)
        Transaction.objects.update(amount=F("amount") + 1)
        events = {event.key: event for event in RecordingBackend.events}
        return events.keys() >= {"invoice.created", "transaction.committed"} and events

    events = wait_until(update_rows_and_find_events, 10)
    created, committed = events["invoice.created"].data, events["transaction.committed"].data
    assert (created["note"], created["total"], created["roles"]) == ("new", "0", ["payer"])
    assert (committed["routeId"], committed["operations"][0]["routeCode"]) == ("new", "new")
    assert get_operation_amounts(events["transaction.committed"]) == [1, 2]
    assert [event.key for event in RecordingBackend.events].count("invoice.created") == 1
    assert list_park_reasons() == []


@pytest.mark.slow
def test_expired_draft_of_unknown_mapping_waits_for_process_that_has_it(sent, track, writers):  # noqa: F811
    script = f"""{TRACK_INVOICE}
track(Invoice, "invoice", fields=fields)
Invoice.objects.create().items.create(role="payer")
Transaction.objects.create(status="APPROVED", amount=3)
"""
    writers.start_script(script + KILL_PROCESS).wait_for_exit(-signal.SIGKILL)
    expire_drafts()
    assert [event.key for event in wait_for_events(1)] == ["transaction.posted"]
    assert list_park_reasons() == []
    track(Invoice, "invoice", fields=INVOICE_FIELDS)
    process.start_polling()
    assert wait_for_events(2)[1].data["roles"] == ["payer"]
