"""django-auditlog connects a receiver for each request, while other threads are saving."""

import sys

import pytest
from auditlog.context import set_actor
from auditlog.models import LogEntry

from tests.contrib.together.books.models import Audited
from tests.support import run_concurrently
from tests.writes import parametrize_write_methods, prepare_approval


@parametrize_write_methods("create", "save")
def test_write_in_request_publishes_event_and_records_user(
    sent, track_transactions, run_in_request, user, way
):
    track_transactions(Audited)
    payment = prepare_approval(way, Audited)
    run_in_request(payment.write)
    assert sent.summaries == [payment.summary]
    assert LogEntry.objects.get(actor=user).changes["status"][1] == "APPROVED"


@pytest.mark.slow
def test_concurrent_writes_with_set_actor_publish_each_event_once(
    sent, track_transactions, user, request
):
    def write_rows():
        for _ in range(50):
            with set_actor(user):
                row = Audited.objects.create(status="APPROVED")
            with set_actor(user):
                row.status = "CANCELED"
                row.save()

    track_transactions(Audited)
    interval = sys.getswitchinterval()
    request.addfinalizer(lambda: sys.setswitchinterval(interval))
    sys.setswitchinterval(1e-5)
    run_concurrently(*[write_rows] * 8)
    assert len(sent.summaries) == len(set(sent.summaries)) == 800
    assert LogEntry.objects.filter(actor=user).count() == 800
