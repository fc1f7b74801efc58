"""django-cacheops caches every model here, and is not invalidated by `update()` or raw SQL."""

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from midaz_streaming import suppress, watch
from testproject.ledger.models import Transaction
from tests.contrib.caches import CacheBypassTests
from tests.integration.audit.support import list_findings, write_by_sql
from tests.integration.hub.conftest import (
    receiver,  # noqa: F401
    start_sending,  # noqa: F401
)
from tests.support import create_transaction, summarize_event


class TestCacheBypass(CacheBypassTests):
    pass


def test_project_queries_are_cached_and_invalidated(sent):
    row = create_transaction("PENDING")
    Transaction.objects.get()
    with CaptureQueriesContext(connection) as queries:
        Transaction.objects.get()
    assert len(queries) == 0
    Transaction.objects.invalidated_update(status="APPROVED")
    assert Transaction.objects.get().status == "APPROVED"
    assert sent.summaries == [summarize_event("committed", row)]


@pytest.mark.parametrize("matches", [0, 1])
def test_update_leaves_inplace_queryset_unchanged(sent, matches):
    for _ in range(matches):
        create_transaction("PENDING", amount=7)
    rows = Transaction.objects.nocache().inplace().filter(amount=7)
    assert rows.update(status="APPROVED") == matches
    assert sent.names == ["committed"] * matches
    create_transaction(amount=7)
    assert rows.count() == matches + 1


def test_repeated_bulk_create_on_inplace_queryset_publishes_each_row(sent):
    rows = Transaction.objects.inplace()
    for _ in range(2):
        rows.bulk_create([Transaction(status="APPROVED", amount=1)])
    with suppress():
        rows.bulk_create([Transaction(status="APPROVED", amount=1)])
    assert sent.names == ["posted"] * 2


def test_watch_leaves_inplace_queryset_unchanged(sent):
    row, rows = create_transaction(), Transaction.objects.inplace()
    with watch(rows):
        pass
    assert list(rows) == [row]


@pytest.mark.slow
def test_audit_bypasses_cache(kafka_stream):
    create_transaction()
    assert list_findings() == {}
    row = create_transaction("PENDING")
    assert "missing" not in list_findings()
    write_by_sql(row, status="APPROVED")
    assert list_findings("--repair") == {"missing": [str(row.pk)]}
    assert list_findings() == {}
