"""django-read-only rejects every write statement outside `temp_writes()`."""

import pytest
from django.db import transaction
from django_read_only import DjangoReadOnlyError, temp_writes

from midaz_streaming.models import OutboxEvent
from tests.support import create_transaction, summarize_event
from tests.writes import in_and_out_of_atomic


@in_and_out_of_atomic
def test_temp_writes_publishes_event_and_stays_read_only(sent, configure, block):
    configure(DJANGO_READ_ONLY=True)
    with block(), temp_writes():
        row = create_transaction()
    assert sent.summaries == [summarize_event("posted", row)]
    assert not OutboxEvent.objects.exists()
    with pytest.raises(DjangoReadOnlyError):
        create_transaction()


def test_commit_in_writable_process_leaves_it_writable(sent):
    for _ in range(2):
        with transaction.atomic():
            create_transaction()
    assert sent.names == ["posted"] * 2
