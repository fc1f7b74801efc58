"""A restore or a failover reuses row ids, while a process still holds the old rows."""

import pytest
from django.core.management import call_command
from django.core.management.color import no_style
from django.core.signals import request_finished, request_started
from django.db import connection, transaction

from midaz_streaming.backends import Refused
from midaz_streaming.models import OutboxEvent
from tests.chaos.postgresql import Restorable
from tests.conftest import require_programs, use_database
from tests.integration.outbox.backends import FailingBackend
from tests.integration.outbox.support import (
    build_ledger_environment,
    get_order_numbers,
    on_each_database,
    outbox,
    publish_orders,
)
from tests.recorder import RecordingBackend
from tests.servers import wait_until
from tests.support import create_transaction

pytestmark = pytest.mark.slow
WRITER_SCRIPT = """
    for _ in range(30):
        with transaction.atomic():
            Transaction.objects.create(status="APPROVED", amount=1)
"""


class PendingSends(list):
    """The sends of this process, which get no delivery report until `complete_sends`."""

    def __init__(self, monkeypatch):
        self.monkeypatch, self.send = monkeypatch, RecordingBackend.send
        monkeypatch.setattr(RecordingBackend, "send", lambda *call: self.append(call))

    def complete_sends(self):
        self.monkeypatch.setattr(RecordingBackend, "send", self.send)
        while self:
            self.send(*self.pop(0))


@pytest.fixture
def pending_sends(sent, monkeypatch):
    sends = PendingSends(monkeypatch)
    yield sends
    sends.complete_sends()


def reset_outbox():
    """Empty the outbox and restart its ids."""
    operations, table = connection.ops, OutboxEvent._meta.db_table
    operations.execute_sql_flush(operations.sql_flush(no_style(), [table], reset_sequences=True))


def get_row_ids():
    return set(outbox.values_list("id", flat=True))


def test_events_written_after_restore_are_all_sent(pending_sends, bare_processes):
    with (
        require_programs(),
        Restorable() as server,
        use_database("default", url := server.create("restored")),
    ):
        call_command("migrate", verbosity=0)
        server.back_up()
        for _ in range(20):
            with transaction.atomic():
                create_transaction()
        wait_until(lambda: len(pending_sends) == 20)
        undone_ids = get_row_ids()
        with server.restoring():
            connection.close()
        bare_processes.start_script(
            WRITER_SCRIPT, **build_ledger_environment(url, FailingBackend)
        ).wait_for_exit()
        assert undone_ids < get_row_ids()
        new = set(outbox.values_list("event_id", flat=True))
        pending_sends.complete_sends()
        wait_until(lambda: not outbox.exists(), 40)
    assert len(new & {event.id for event in RecordingBackend.events}) == 30


@on_each_database
@pytest.mark.parametrize("error", [None, Refused("too large")], ids=["taken", "refused"])
def test_late_report_changes_no_row_that_reuses_its_id(
    database, sent, pending_sends, bare_processes, error
):
    reset_outbox()
    publish_orders(range(20))
    wait_until(lambda: len(pending_sends) == 20)
    undone_ids = get_row_ids()
    reset_outbox()
    bare_processes.start_script(
        WRITER_SCRIPT, **build_ledger_environment(database, FailingBackend)
    ).wait_for_exit()
    assert undone_ids < get_row_ids()
    sent.fail(lambda event: event.key == "order.placed" and error)
    pending_sends.complete_sends()
    sent.wait()
    outbox.exclude(available_at=None).update(available_at=0)  # Their writer has ended.
    wait_until(lambda: not outbox.exclude(available_at=None).exists())
    assert (sent.names.count("posted"), outbox.count()) == (30, 0)


@on_each_database
def test_rows_reusing_ids_in_flight_are_sent_in_order(sent, pending_sends):
    reset_outbox()
    publish_orders(range(20), subject=lambda number: number % 10)
    wait_until(lambda: len(pending_sends) >= 10)
    reset_outbox()
    publish_orders(range(100, 130), subject=lambda number: number % 10)
    pending_sends.complete_sends()
    wait_until(lambda: not outbox.exists(), 40)
    new = [number for number in get_order_numbers(sent.events) if number >= 100]
    assert sorted(new, key=lambda number: number % 10) == [
        number for first in range(100, 110) for number in range(first, 130, 10)
    ]


def test_late_failure_does_not_send_restored_draft(sent, pending_sends, configure):
    configure(STREAMING_PAYLOAD_HOOK=lambda payload: payload | {"description": "redacted"})
    request_started.send(None)
    create_transaction(description="private")
    backup = outbox.get()
    request_finished.send(None)
    [(_, _, done)] = wait_until(lambda: list(pending_sends))
    backup.save()
    pending_sends.clear()
    pending_sends.complete_sends()
    done(ConnectionError("down"))
    wait_until(lambda: not outbox.exists(), 40)
    assert [event.data["description"] for event in sent.events] == ["redacted"]
