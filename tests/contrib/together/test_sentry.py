"""sentry-sdk, with its default data collection, wraps cursors, receivers, threads and logging."""

from uuid import uuid4

import pytest
import sentry_sdk
from django.core import checks
from django.db import DatabaseError, transaction
from django.db.models.signals import post_save

from midaz_streaming import InvalidEvent, publish, suppress
from testproject.ledger.models import Transaction
from tests.contrib.together.monitoring import RecordingTransport
from tests.support import create_transaction
from tests.writes import (
    connect_receiver,
    execute_sql,
    in_and_out_of_atomic,
    list_park_reasons,
    prepare_approval,
    with_main_write_methods,
)

# Not a local variable of a test, whose frame Sentry rightly records.
SECRET = uuid4().hex


def list_reports(item_type):
    sentry_sdk.flush()
    return [item.payload.json for item in RecordingTransport.items if item.type == item_type]


def list_frames(report):
    stacks = [value["stacktrace"] for value in report["exception"]["values"]]
    return [frame for stack in stacks for frame in stack["frames"]]


def clear_reports():
    sentry_sdk.flush()
    RecordingTransport.items.clear()
    sentry_sdk.get_isolation_scope().clear_breadcrumbs()


@pytest.fixture(autouse=True)
def pending_row(sent):
    """A row with `SECRET`. The parameters of the project's own INSERT are not in a breadcrumb."""
    with suppress():
        create_transaction("PENDING", description=SECRET)
    clear_reports()


def test_system_checks_with_patches_of_all_packages_report_no_issue():
    messages = checks.run_checks(databases=["default"])
    assert [message for message in messages if "midaz" in message.id] == []


@with_main_write_methods
@in_and_out_of_atomic
def test_traced_write_records_outbox_statement_and_no_error(sent, way, block):
    payment = prepare_approval(way)
    with sentry_sdk.start_span(name="paying"), block():
        payment.write()
    assert sent.summaries == [payment.summary]
    names = [span["name"] for batch in list_reports("span") for span in batch["items"]]
    assert any("INSERT" in name and "midaz_streaming_outboxevent" in name for name in names)
    assert list_reports("event") == []


@in_and_out_of_atomic
def test_parked_event_is_reported_without_payload(sent, configure, block):
    configure(STREAMING_PAYLOAD_HOOK=lambda payload: 1 / 0)
    with block():
        Transaction.objects.update(status="APPROVED")
    assert (sent.events, list_park_reasons()) == ([], ["hook"])
    [report] = list_reports("event")
    assert report["logger"] == "midaz_streaming"
    assert SECRET not in str([report, list_reports("span")])


def test_later_error_has_parameters_of_project_queries_only(sent):
    Transaction.objects.update(status="APPROVED", route="visible")
    sentry_sdk.capture_message("An unrelated error.")
    [report] = list_reports("event")
    breadcrumbs = str(report["breadcrumbs"])
    assert "midaz_streaming_outboxevent" in breadcrumbs
    assert "visible" in breadcrumbs
    assert SECRET not in str(report)


def test_failing_outbox_insert_is_reported_without_payload(sent):
    with pytest.raises(DatabaseError) as raised, transaction.atomic():
        execute_sql("ALTER TABLE midaz_streaming_outboxevent DROP COLUMN body")
        Transaction.objects.update(status="APPROVED")
    sentry_sdk.capture_exception(raised.value)
    [report] = list_reports("event")
    assert any(frame["module"].startswith("midaz_streaming.") for frame in list_frames(report))
    assert SECRET not in str(report)


def test_invalid_custom_event_is_reported_without_payload(sent):
    with pytest.raises(InvalidEvent) as raised:
        publish("order.placed", {"text": SECRET}, subject="\n")
    sentry_sdk.capture_exception(raised.value)
    assert SECRET not in str(list_reports("event"))


def test_error_in_project_receiver_keeps_its_variables(sent):
    def fail(**_):
        divisor = 0
        return 1 / divisor

    with connect_receiver(post_save, fail), pytest.raises(ZeroDivisionError) as raised:
        create_transaction()
    sentry_sdk.capture_exception(raised.value)
    [report] = list_reports("event")
    assert list_frames(report)[-1]["vars"]["divisor"] == "0"
