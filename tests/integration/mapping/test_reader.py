"""`RowReader` gives the same snapshots whether a row and its list take one statement or two."""

from datetime import UTC, datetime, timedelta

from django.db import connection
from django.db.models import Q
from django.test.utils import CaptureQueriesContext

from midaz_streaming.mapping.registry import get_mappings, get_reader
from testproject.ledger.models import Operation, Transaction
from tests.support import create_transaction
from tests.writes import execute_sql


def get_transaction_reader():
    return get_reader(get_mappings()[0], "default")


def test_single_row_and_its_list_take_one_statement(database, configure):
    configure(STREAMING_OPERATION_FILTER=~Q(account_alias="100%"))
    rows = [create_transaction(metadata={"index": index}) for index in range(2)]
    for index in range(30):
        operation = rows[0].operations.create(amount=index)
        created_at = datetime(2027, 1, 1, tzinfo=UTC) - timedelta(days=index * 7 % 30)
        Operation.objects.filter(pk=operation.pk).update(created_at=created_at)
    reader = get_transaction_reader()
    expected = reader.read_snapshots(connection, [row.pk for row in rows])
    assert [len(expected[row.pk].lists[0]) for row in rows] == [30, 0]
    for row in rows:
        with CaptureQueriesContext(connection) as queries:
            snapshots = reader.read_snapshots(connection, [row.pk])
            reader.load_collections(connection, snapshots)
        assert (snapshots, len(queries)) == ({row.pk: expected[row.pk]}, 1)
    assert reader.read_snapshots(connection, [Transaction().pk]) == {}


def test_unreadable_list_item_is_the_error_of_its_owner(database):
    row = create_transaction()
    row.operations.create(amount=1)
    execute_sql("UPDATE ledger_operation SET created_at = 'infinity'")
    [snapshot] = get_transaction_reader().read_snapshots(connection, [row.pk]).values()
    assert (snapshot.state.code, type(snapshot.error)) == ("APPROVED", ValueError)
