"""The backfill, with a backend that has no topic to read."""

from datetime import UTC, datetime
from uuid import UUID

import pytest
from django.core.management import CommandError
from django.db import transaction

from midaz_streaming import flush
from midaz_streaming.audit.history import History
from midaz_streaming.models import EventLogEntry
from testproject.ledger.models import Transaction
from tests.integration.audit.support import disable_streaming, simulate_upgrade
from tests.support import (
    build_transaction,
    create_transaction,
    on_all_databases,
    run_command,
    summarize_event,
)
from tests.writes import execute_sql

CREATION_TIME = datetime(2020, 1, 1, tzinfo=UTC)


@on_all_databases
def test_backfill_of_rows_older_than_the_log_follows_before(sent):
    simulate_upgrade()
    with disable_streaming():
        # The keys descend, so that a scan meets each reversal before its original.
        original = create_transaction(pk=UUID(int=3, version=4))
        reversal = create_transaction(pk=UUID(int=2, version=4), parent_transaction=original)
        last_reversal = create_transaction(pk=UUID(int=1, version=4), parent_transaction=reversal)
        canceled, _, updated = map(create_transaction, ("CANCELED", "PENDING", "APPROVED"))
        rows = Transaction.objects.bulk_create([build_transaction() for _ in range(1000)])
        Transaction.objects.update(created_at=CREATION_TIME, updated_at=CREATION_TIME)
        updated.save(update_fields=["updated_at"])
        create_transaction()
    assert "Left out 1,006 rows" in run_command("streaming_backfill", "--send")
    output = run_command("streaming_backfill", "--before", " 2021-01-01")
    assert (
        "1,004 events to publish: 1 transaction.canceled, 1,001 transaction.posted, 2 transaction."
        "reverted" in output
    )
    assert "Left out 1 row " in output
    assert sent.summaries == []

    output = run_command("streaming_backfill", "--before", "2021-01-01T00:00:00z", "--send")
    assert "Sent 1,004" in output
    ordered = [
        summarize_event("posted", original),
        summarize_event("reverted", reversal),
        summarize_event("reverted", last_reversal),
    ]
    assert sorted(sent.summaries) == sorted(
        [
            *ordered,
            summarize_event("canceled", canceled),
            *(summarize_event("posted", row) for row in rows),
        ]
    )
    assert [summary for summary in sent.summaries if summary in ordered] == ordered
    assert {(UUID(event.id).version, event.time) for event in sent.events} == {(7, CREATION_TIME)}

    sent.clear()
    run_command("streaming_backfill", "--before", "2022-01-01", "--send", "--include-updated")
    assert sent.summaries == [summarize_event("posted", updated)]


def test_backfill_needs_no_topic_if_the_log_is_complete(sent):
    published = create_transaction()
    with disable_streaming():
        unpublished = create_transaction()
    assert "Sent 1." in run_command("streaming_backfill", "--send")
    assert sent.summaries == [summarize_event("posted", row) for row in (published, unpublished)]


def test_backfill_refuses_invalid_options_and_unknown_tenant(sent, configure):
    with pytest.raises(CommandError, match="write it as 2027-01-31"):
        run_command("streaming_backfill", "--before", "01/02/2024")
    with pytest.raises(CommandError, match="from 1 to 64"):
        run_command("streaming_backfill", "--workers", "0")
    configure(STREAMING_TENANT_RESOLVER=lambda: "whoever")
    with pytest.raises(CommandError, match="can't know the tenant"):
        run_command("streaming_backfill", "--before", "2100-01-01", "--send")
    with disable_streaming():
        create_transaction()
    run_command("streaming_backfill", "--before", "2100-01-01", "--send", "--tenant", "acme")
    assert [event.tenant_id for event in sent.events] == ["acme"]


def test_entries_of_many_rows_are_read_by_index_without_changing_the_planner(sent):
    rows = Transaction.objects.bulk_create([build_transaction() for _ in range(300)])
    assert flush()
    execute_sql(f"ANALYZE {EventLogEntry._meta.db_table}")
    select_state = (
        "SELECT seq_scan, current_setting('enable_seqscan') FROM pg_stat_xact_user_tables "
        f"WHERE relname = '{EventLogEntry._meta.db_table}'"
    )
    with transaction.atomic():
        state_before = execute_sql(select_state)
        assert len(History(["default"]).read_logs([str(row.pk) for row in rows])) == len(rows)
        assert execute_sql(select_state) == state_before
