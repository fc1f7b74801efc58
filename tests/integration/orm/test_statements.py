"""Other packages rewrite and observe the statements that pass through Django's cursor."""

import pytest
import sqlparse
from django.db import connection, transaction

from midaz_streaming import publish
from tests.apps.bank.models import TRANSFERS, Share, Transfer
from tests.support import parametrize_databases, run_concurrently, summarize_event
from tests.writes import (
    CHANGES,
    INSERTS,
    build_upsert_options,
    execute_sql,
    get_operation_amounts,
    in_and_out_of_atomic,
    on_each_vendor,
    prepare_approval,
)

MODES = {
    "plain": dict,
    "ignore": lambda: {"ignore_conflicts": True},
    "upsert": build_upsert_options,
}


def rewrite_statements(template):
    return connection.execute_wrapper(
        lambda execute, statement, *rest: execute(template.format(statement), *rest)
    )


@on_each_vendor
@in_and_out_of_atomic
@pytest.mark.parametrize("template", ["/* app='shop' */ {}", "{} /* app='shop' */", "-- x\n{}"])
def test_wrapper_that_comments_each_statement_loses_no_event(sent, block, template):
    payments = [prepare_approval(way) for way in (*INSERTS, *CHANGES)]
    with rewrite_statements(template), block():
        for payment in payments:
            payment.write()
    assert sorted(sent.summaries) == sorted(payment.summary for payment in payments)


@on_each_vendor
def test_commented_insert_with_ignore_conflicts_publishes_only_new_rows(sent, configure):
    configure(**TRANSFERS)
    Transfer.objects.create(reference="old")
    rows = [Transfer(reference=value, status="APPROVED") for value in ("old", "new")]
    with rewrite_statements("/* app='shop' */ {}"):
        Transfer.objects.bulk_create(rows, ignore_conflicts=True)
    assert sent.summaries == [summarize_event("posted", Transfer.objects.get(reference="new"))]


@on_each_vendor
@in_and_out_of_atomic
def test_each_statement_of_the_app_is_a_single_ordinary_one(sent, block):
    def record_statement(execute, statement, *rest):
        statements.append(statement)
        return execute(statement, *rest)

    statements = []
    with connection.execute_wrapper(record_statement):
        for way in (*INSERTS, *CHANGES) * 2:
            before = len(statements)
            with block():
                prepare_approval(way).write()
            assert any(
                "INSERT" in value and "outboxevent" in value for value in statements[before:]
            ), way
        with block():
            publish("order.placed", {})
    assert len(sent.events) == 19
    for statement in set(statements):
        assert len(sqlparse.split(statement)) == 1
        assert statement.split()[0] not in ("PREPARE", "EXECUTE", "DEALLOCATE", "COPY")
    if connection.vendor == "postgresql":
        assert execute_sql("SELECT name FROM pg_prepared_statements") == []


@on_each_vendor
@in_and_out_of_atomic
@pytest.mark.parametrize("mode", MODES)
def test_bulk_create_without_keys_publishes_generated_keys(sent, configure, block, mode):
    configure(**TRANSFERS)
    old = Transfer.objects.create(reference="old")
    statuses = {"a": "APPROVED", "b": "PENDING", "c": "APPROVED", "d": "APPROVED"}
    if mode != "plain":
        statuses = {"old": "APPROVED"} | statuses
    rows = [Transfer(reference=name, status=status) for name, status in statuses.items()]
    options = build_upsert_options("reference") if mode == "upsert" else MODES[mode]()
    with block():
        Transfer.objects.bulk_create(rows, batch_size=3, **options)
    expected = [summarize_event("posted", Transfer.objects.get(reference=name)) for name in "acd"]
    assert sorted(sent.summaries) == [summarize_event("committed", old)] * (
        mode == "upsert"
    ) + sorted(expected)


@parametrize_databases("postgresql", "mariadb", "mysql")
@pytest.mark.parametrize("mode", ["plain", "ignore"])
def test_concurrent_bulk_creates_without_keys_publish_their_own_rows(sent, configure, mode):
    def insert_rows(commits):
        for _ in range(10):
            with transaction.atomic():
                rows = [Transfer(status="APPROVED") for _ in range(5)]
                Transfer.objects.bulk_create(rows, **MODES[mode]())
                transaction.set_rollback(not commits)

    configure(**TRANSFERS)
    run_concurrently(
        *(lambda commits=commits: insert_rows(commits) for commits in (True, True, False, True))
    )
    assert Transfer.objects.count() == 150
    assert sorted(sent.summaries) == sorted(
        summarize_event("posted", row) for row in Transfer.objects.all()
    )


@on_each_vendor
@in_and_out_of_atomic
def test_operations_with_composite_key_have_distinct_ids(sent, configure, block):
    configure(**TRANSFERS, STREAMING_TRANSACTION_FIELDS={"operations": "shares"})
    with block():
        for base in (100, 200):
            row = Transfer.objects.create(status="APPROVED", amount=base)
            for number in (2, 1):
                Share.objects.create(transfer=row, number=number, amount=base + number)
    assert sorted(map(get_operation_amounts, sent.events)) == [[101, 102], [201, 202]]
    assert len({value["id"] for event in sent.events for value in event.data["operations"]}) == 4
