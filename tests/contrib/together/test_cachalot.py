"""django-cachalot caches queries, and is not invalidated by other processes' writes."""

from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext

from midaz_streaming import tenant
from testproject.ledger.models import Transaction
from tests.contrib.caches import CacheBypassTests
from tests.integration.audit.support import list_findings
from tests.integration.hub.conftest import (
    receiver,  # noqa: F401
    start_sending,  # noqa: F401
)
from tests.support import create_transaction, run_command
from tests.writes import (
    create_operations,
    get_operation_amounts,
    in_and_out_of_atomic,
    parametrize_write_methods,
    prepare_approval,
    with_all_write_methods,
)


class TestCacheBypass(CacheBypassTests):
    pass


@with_all_write_methods
@in_and_out_of_atomic
def test_project_queries_are_cached_and_invalidated(sent, way, block):
    payment = prepare_approval(way)
    assert not payment.stored
    with CaptureQueriesContext(connection) as queries:
        assert not payment.stored
    assert len(queries) == 0
    with block():
        payment.write()
        create_operations(payment.row, 1)
    assert payment.stored
    assert sent.summaries == [payment.summary]
    assert get_operation_amounts(sent.events[0]) == [1]


@parametrize_write_methods("save", "update", "bulk_update", "update_conflicts")
def test_stale_cache_does_not_affect_classification(sent, execute_externally, way):
    payment = prepare_approval(way)
    payment.write()
    payment.write()
    execute_externally("UPDATE ledger_transaction SET status = 'PENDING'")
    payment.write()
    assert sent.summaries == [payment.summary] * 2


def test_event_includes_operations_added_by_other_connection(sent, execute_externally):
    with transaction.atomic():
        other = create_transaction("PENDING")
        create_operations(other, 5)
    row = create_transaction()
    assert not row.operations.exists()
    execute_externally("UPDATE ledger_operation SET transaction_id = %s", [row.pk])
    assert [get_operation_amounts(event) for event in sent.events] == [[5]]
    assert Transaction.objects.count() == 2


def test_outbox_admin_bypasses_cache(sent, client, user):
    def count_listed_events():
        sent.wait()
        return len(client.get("/admin/midaz_streaming/outboxevent/").context["cl"].result_list)

    client.force_login(user)
    assert count_listed_events() == 0
    with tenant(""):
        create_transaction()
    assert count_listed_events() == 1
    run_command("streaming_requeue", "--tenant", "acme")
    assert count_listed_events() == 0


def test_audit_bypasses_cache(kafka_stream, execute_externally):
    create_transaction()
    assert list_findings() == {}
    copy = "jsonb_build_object('id', gen_random_uuid(), 'created_at', now())"
    [(key,)] = execute_externally(
        f"INSERT INTO ledger_transaction SELECT (jsonb_populate_record(old, {copy})).* "
        "FROM ledger_transaction old RETURNING id::text"
    )
    assert list_findings("--repair") == {"missing": [key]}
    assert list_findings() == {}
