"""The outbox and the relay, with a backend whose failures the test chooses."""

import logging
import threading
import time
from decimal import Decimal

import pytest
from django.core.management import CommandError
from django.db import OperationalError, connection, connections, transaction
from django.db.backends.postgresql.psycopg_any import is_psycopg3
from django.db.models import F

from midaz_streaming import InvalidEvent, flush, publish, signals, suppress, tenant
from midaz_streaming.backends import Refused
from midaz_streaming.backends.local import MemoryBackend
from midaz_streaming.outbox import process
from testproject.ledger.models import Position, Transaction
from tests.apps.shop.mapping import build_payment_settings
from tests.apps.shop.models import Payment
from tests.conftest import use_database
from tests.integration.outbox.backends import UnresponsiveBackend
from tests.integration.outbox.support import commit_transaction, get_order_numbers, outbox
from tests.recorder import RecordingBackend
from tests.servers import wait_until
from tests.support import (
    build_transaction,
    create_transaction,
    on_all_databases,
    parametrize_databases,
    run_command,
    run_concurrently,
    summarize_event,
)

OVERSIZED = {"blob": "x" * (1 << 20)}


def get_park_reasons():
    flush()
    return list(outbox.filter(available_at=None).values_list("reason", flat=True))


@on_all_databases
def test_outage_parks_nothing_and_keeps_order(sent):
    sent.fail(lambda event: ConnectionError("down"))
    row = commit_transaction()
    with transaction.atomic():
        Transaction.objects.update(status="CANCELED")
    reversal = commit_transaction(parent_transaction=row)
    wait_until(lambda: outbox.first().attempts >= 2)
    stored = [(item.event_id, bytes(item.body)) for item in outbox.all()]
    assert not outbox.filter(available_at=None).exists()
    sent.fail(None)
    wait_until(lambda: not outbox.exists())
    assert sent.summaries == [
        summarize_event("posted", row),
        summarize_event("canceled", row),
        summarize_event("reverted", reversal),
    ]
    assert [(event.id, event.body) for event in sent.events] == stored


@on_all_databases
def test_refused_event_blocks_only_its_ordering_key(sent):
    sent.fail(lambda event: event.data["n"] == 1 and Refused("too large"))
    with transaction.atomic():
        for number, subject in enumerate("aaab", 1):
            publish("order.placed", {"n": number}, subject=subject)
    assert (get_order_numbers(sent.events), get_park_reasons(), outbox.count()) == (
        [4],
        ["refused"],
        3,
    )
    with pytest.raises(CommandError, match="1 still can't be sent"):
        run_command("streaming_requeue")
    assert "1 parked" in run_command("streaming_relay", "--once")
    sent.fail(None)
    assert "Requeued 1." in run_command("streaming_requeue")
    assert get_order_numbers(sent.events) == [4, 1, 2, 3]


@on_all_databases
def test_concurrent_writers_of_one_subject_send_in_commit_order(sent):
    Position.objects.create()

    def write_events():
        for _ in range(40):
            with transaction.atomic():
                Position.objects.update(total=F("total") + 1)
                publish("order.placed", {"n": int(Position.objects.get().total)}, subject="one")

    run_concurrently(write_events, write_events, write_events)
    assert get_order_numbers(sent.events) == list(range(1, 121))


def test_overlapping_transactions_send_in_commit_order(sent):
    sent.fail(lambda event: ConnectionError("down"))
    with transaction.atomic():
        publish("order.placed", {"n": 2}, subject="one")
        run_concurrently(lambda: publish("order.placed", {"n": 1}, subject="one"))
    sent.fail(None)
    wait_until(lambda: not outbox.exists())
    assert get_order_numbers(sent.events) == [1, 2]


def test_row_committed_after_higher_ids_is_sent(sent, monkeypatch):
    original_commit = connection._commit

    def commit_slowly():
        run_concurrently(lambda: publish("order.placed", {"n": 1}, subject="quick"))
        assert get_order_numbers(sent.events) == [1]
        original_commit()

    with monkeypatch.context() as patch:
        patch.setattr(connections["default"], "_commit", commit_slowly)
        publish("order.placed", {"n": 2}, subject="slow")
    assert get_order_numbers(sent.events) == [1, 2]


def test_valid_events_behind_many_refused_ones_are_sent(sent):
    sent.fail(lambda event: event.data["n"] < 2500 and Refused("no"))
    with transaction.atomic():
        for number in range(2510):
            publish("order.placed", {"n": number}, subject=number)
    assert sorted(get_order_numbers(sent.events)) == list(range(2500, 2510))
    assert get_park_reasons() == ["refused"] * 2500


def run_failing_hook(payload):
    if payload["amount"] == "13":
        with connection.cursor() as cursor:
            cursor.execute("SELECT private_column FROM nowhere")


@on_all_databases
def test_failing_hook_parks_event_and_requeue_sends_committed_payload(sent, configure, caplog):
    configure(STREAMING_PAYLOAD_HOOK=f"{__name__}.run_failing_hook")
    failing, valid = Transaction.objects.bulk_create(
        [build_transaction(amount=13), build_transaction()]
    )
    sent.wait()
    Transaction.objects.filter(pk=failing.pk).update(status="CANCELED", amount=14)
    assert (sent.summaries, get_park_reasons()) == ([summarize_event("posted", valid)], ["hook"])
    assert "nowhere" not in caplog.text
    event_id = outbox.first().event_id
    sent.clear()
    calls = []
    configure(STREAMING_PAYLOAD_HOOK=lambda payload: calls.append(1) or payload | {"hooked": True})
    run_command("streaming_requeue", event_id.upper())
    assert len(calls) == 1
    assert sent.summaries == [
        summarize_event("posted", failing),
        summarize_event("canceled", failing),
    ]
    assert (sent.events[0].id, sent.events[0].data["amount"], sent.events[0].data["hooked"]) == (
        event_id,
        "13",
        True,
    )


@on_all_databases
@pytest.mark.parametrize("megabytes", [1, 17])
def test_oversized_event_is_parked_until_row_shrinks(sent, megabytes):
    with transaction.atomic():
        row = create_transaction()
        for _ in range(megabytes):
            row.operations.create(type="DEBIT", amount=1, metadata=OVERSIZED)
    assert (sent.summaries, get_park_reasons()) == ([], ["too_large"])
    event_id = outbox.get().event_id
    row.operations.update(metadata={})
    run_command("streaming_requeue", "--reason", "too_large")
    assert [event.id for event in sent.events] == [event_id]


@on_all_databases
@pytest.mark.parametrize(
    "invalid_tenant", ["", None, " ", "a\nb", "a\x00", "\ud800", "x" * 257], ids=range(7)
)
def test_invalid_tenant_parks_event_instead_of_using_default(sent, invalid_tenant):
    with tenant(invalid_tenant):
        create_transaction()
        publish("order.placed", {})
    assert (sent.summaries, get_park_reasons()) == ([], ["tenant"] * 2)
    with pytest.raises(CommandError, match="2 still"):
        run_command("streaming_requeue")
    run_command("streaming_requeue", "--tenant", "acme")
    assert [(event.tenant_id, event.partition_key) for event in sent.events] == [
        ("acme", "acme")
    ] * 2


def test_failing_tenant_resolver_parks_event(sent, configure):
    configure(STREAMING_TENANT_RESOLVER=lambda: 1 / 0)
    create_transaction()
    assert (get_park_reasons(), outbox.get().last_error) == (
        ["tenant"],
        "ZeroDivisionError: division by zero",
    )


@pytest.mark.parametrize(
    ("column", "invalid_value", "reason"),
    [("merchant", "", "tenant"), ("typed_amount", "lots", "payload")],
)
def test_requeue_of_corrected_row_sends_new_values(sent, configure, column, invalid_value, reason):
    configure(**build_payment_settings(tenantId="merchant", amount="typed_amount"))
    Payment.objects.create(phase=2, **{column: invalid_value})
    assert get_park_reasons() == [reason]
    Payment.objects.update(merchant="acme", typed_amount="0.0")
    run_command("streaming_requeue")
    assert [(event.tenant_id, event.data["amount"]) for event in sent.events] == [("acme", "0")]


def test_requeue_of_unknown_id_raises_error_naming_it(sent):
    with pytest.raises(CommandError, match="No parked event has the id 'nope'"):
        run_command("streaming_requeue", "nope")


@pytest.mark.parametrize(
    "change",
    [{"STREAMING_ENABLED": False}, {"STREAMING_BACKEND": "noop"}, {"STREAMING_BACKEND": "memory"}],
)
def test_backlog_is_kept_while_backend_does_not_deliver(sent, configure, client, settings, change):
    sent.fail(lambda event: ConnectionError("down"))
    row = create_transaction()
    configure(**change)
    sent.fail(None)
    create_transaction()
    client.get("/v1/streaming/manifest")
    with pytest.raises(CommandError, match="can send nothing"):
        run_command("streaming_relay", "--once")
    assert outbox.count() == 1
    configure(
        STREAMING_ENABLED=True,
        STREAMING_BACKEND=RecordingBackend,
        SECRET_KEY="rotated",
    )
    client.get("/v1/streaming/manifest")  # A request is enough to start the poller.
    wait_until(lambda: not outbox.exists())
    assert (sent.summaries, sent.events[0].source) == ([summarize_event("posted", row)], "ledger")


def test_relay_once_fails_after_idle_timeout(sent):
    sent.fail(lambda event: ConnectionError("down"))
    commit_transaction()
    with pytest.raises(CommandError, match="Some events are still unsent"):
        run_command("streaming_relay", "--once", "--timeout", "1")


class ReplicaRouter:
    def db_for_read(self, model, **hints):
        return "default"

    def db_for_write(self, model, **hints):
        return "other"


def test_outbox_uses_database_of_write(sent, configure, tmp_path):
    with use_database("other", f"sqlite:///{tmp_path}/other.sqlite3"):
        run_command("migrate", "--database", "other")
        create_transaction("PENDING").save(using="other")
        configure(DATABASE_ROUTERS=[ReplicaRouter()], STREAMING_PAYLOAD_HOOK=lambda payload: None)
        sent.fail(lambda event: ConnectionError("down"))
        for commits in (False, True):
            with transaction.atomic("other"):
                row = Transaction.objects.get()
                row.status, row.amount = "APPROVED", 2
                row.save()
                transaction.set_rollback(not commits, "other")
            assert (outbox.using("other").count(), outbox.using("default").count()) == (commits, 0)
        process.close_relays(0.2)
        sent.fail(None)
        run_command("streaming_relay", "--once")
        assert (sent.summaries, sent.events[0].data["amount"]) == (
            [summarize_event("committed", row)],
            "2",
        )


@pytest.mark.skipif(not is_psycopg3, reason="Django's pool needs psycopg 3")
def test_relay_takes_no_connection_from_pool(sent, database):
    with use_database(
        "default", database, OPTIONS={"pool": {"min_size": 1, "max_size": 2, "timeout": 5}}
    ):
        create_transaction()
        assert sent.names == ["posted"]
        run_concurrently(create_transaction)
        assert sent.names == ["posted"] * 2
        process.close_relays(1)
        connection.close()
        connection.close_pool()


@pytest.mark.parametrize("journal", ["DELETE", "WAL"])
def test_relay_causes_no_lock_error_in_sqlite_writes(sent, tmp_path, journal):
    with use_database(
        "default",
        f"sqlite:///{tmp_path}/db.sqlite3",
        OPTIONS={"init_command": f"PRAGMA journal_mode={journal}"},
    ):
        run_command("migrate")
        Position.objects.bulk_create([Position(alias=number) for number in range(3)])
        for _ in range(40):
            Transaction.objects.bulk_create([build_transaction("PENDING") for _ in range(5)])
            Transaction.objects.update(status="APPROVED")
            with transaction.atomic():  # Reads, lets the relay try to write, and then writes.
                Position.objects.count()
                time.sleep(0.01)
                Position.objects.update(total=1)
            create_transaction()
            for position in Position.objects.iterator(chunk_size=1):
                time.sleep(0.004)
                position.save()
        assert len(sent.events) == len({event.id for event in sent.events}) == 240
        assert not outbox.exists()


@parametrize_databases("sqlite")
def test_concurrent_sqlite_writers_get_no_lock_error(sent):
    def approve_transactions():
        for _ in range(20):
            row = create_transaction("PENDING")
            row.status = "APPROVED"
            row.save()

    run_concurrently(*[approve_transactions] * 4)
    assert sent.names == ["committed"] * 80


def test_best_effort_stores_nothing_and_logs_each_drop(sent, configure, caplog):
    configure(STREAMING_OUTBOX=False)
    sent.fail(lambda event: event.data["amount"] == "2" and OperationalError("down"))
    for fields in ({}, {"amount": 2}, {"metadata": OVERSIZED}):
        create_transaction(description="private", **fields)
    assert (sent.names, outbox.count()) == (["posted"], 0)
    assert [record.levelno for record in caplog.records if "Dropped" in record.message] == [
        logging.ERROR
    ] * 2
    assert "private" not in caplog.text


def test_best_effort_uses_whole_buffer_during_outage(sent, configure, caplog):
    configure(
        STREAMING_OUTBOX=False,
        STREAMING_MAX_BUFFERED_RECORDS=300,
        STREAMING_BACKEND=UnresponsiveBackend,
    )
    publish("order.placed", {})
    time.sleep(2.1)
    for _ in range(300):
        publish("order.placed", {})
    assert caplog.text.count("too many events") == 1


def test_signals_are_sent_despite_failing_receiver(sent):
    received = []

    def receive_signal(event, reason=None, **_):
        received.append((event.key, reason))
        raise RuntimeError("A receiver's failure changes nothing.")

    signals.event_delivered.connect(receive_signal)
    signals.event_parked.connect(receive_signal)
    create_transaction(metadata=OVERSIZED)
    create_transaction()
    assert sent.names == ["posted"]
    assert received == [("transaction.posted", "too_large"), ("transaction.posted", None)]


def test_local_backends_start_no_thread(database, configure, capsys):
    MemoryBackend.events.clear()
    for name in ("noop", "console", "memory"):
        configure(
            STREAMING_ENABLED=True, STREAMING_CLOUDEVENTS_SOURCE="ledger", STREAMING_BACKEND=name
        )
        with transaction.atomic():
            create_transaction(description=f"{name}\x1b\x9b")
        assert "midaz-streaming" not in [thread.name for thread in threading.enumerate()]
    assert flush(0)
    [line] = capsys.readouterr().out.splitlines()
    assert line.startswith("transaction.posted") and line.isprintable() and "console" in line
    assert [event.data["description"][:6] for event in MemoryBackend.events] == ["memory"]


def test_console_backend_prints_script_write_without_flush(database, configure, capsys):
    configure(
        STREAMING_ENABLED=True, STREAMING_CLOUDEVENTS_SOURCE="ledger", STREAMING_BACKEND="console"
    )
    row = create_transaction()
    row.operations.create(type="DEBIT", amount=1)
    row.operations.create(type="CREDIT", amount=1, account_alias="@late")
    assert "@late" in wait_until(lambda: capsys.readouterr().out)


def test_publish_sends_event_with_subject_and_tenant(sent):
    with transaction.atomic(), tenant("acme"):
        row = create_transaction()
        publish("fee_charge.applied", {"amount": Decimal("0.50")}, subject=row.pk)
        publish("order.placed", {}, tenant_id="other")
        with suppress():
            publish("order.placed", {})
    events = {event.key: event for event in sent.events}
    fee, order = events["fee_charge.applied"], events["order.placed"]
    assert (len(sent.events), fee.body, fee.subject, fee.tenant_id) == (
        3,
        b'{"amount":"0.5"}',
        str(row.pk),
        "acme",
    )
    assert (order.tenant_id, "ce-subject" in order.headers) == ("other", False)


@pytest.mark.parametrize(
    ("key", "data", "options", "message"),
    [
        ("order.plcaed", {}, {}, "did you mean 'order.placed'"),
        ("transaction.posted", {}, {}, "by saving"),
        ("order.placed", {}, {"subject": "a\nb"}, "control character"),
        ("order.placed", {}, {"subject": "é" * 513}, "longer than 1024"),
        ("order.placed", {}, {"subject": object()}, "must be text"),
        ("order.placed", {}, {"tenant_id": ""}, "empty"),
        ("order.placed", OVERSIZED, {}, "too large"),
        ("order.placed", [], {}, "must be a dict"),
        ("order.placed", {"a": {1}}, {}, "holds a set"),
        ("order.placed", {"a": float("nan")}, {}, "NaN"),
        ("order.placed", {"a": Decimal("1E+999999999")}, {}, "too long"),
        ("order.placed", {"a": "\ud800"}, {}, "Unicode"),
    ],
)
def test_publish_rejects_invalid_event_even_when_disabled(key, data, options, message):
    with pytest.raises(InvalidEvent, match=message):
        publish(key, data, **options)
