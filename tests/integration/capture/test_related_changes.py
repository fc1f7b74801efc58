"""A write to a row that an entity's payload lists publishes that entity's `updated`."""

from threading import Barrier

import pytest
from django.contrib.contenttypes.fields import GenericRelation
from django.db import connection, models, transaction
from django.db.models import F
from django.test.utils import CaptureQueriesContext

from midaz_streaming import publish, unit_of_work, watch
from tests.apps.shop.models import Invoice, Item, Tag
from tests.integration.orm.isolation import use_isolation_level
from tests.servers import wait_until
from tests.support import parametrize_databases, run_concurrently
from tests.writes import (
    build_upsert_options,
    execute_sql,
    on_each_vendor,
)

FIELDS = {"total": "total", "tags": "tags__name", "amounts": "items__amount"}
on_each_server = parametrize_databases("postgresql", "mariadb", "mysql")


@pytest.fixture
def invoices(sent, track):
    """Two tracked invoices with the keys 1 and 2, whose `created` events are cleared."""
    track(Invoice, "invoice", fields=FIELDS)
    rows = Invoice.objects.bulk_create([Invoice(pk=1), Invoice(pk=2)])
    sent.clear()
    return rows


def pop_lists(sent, key):
    """Return the subject and the list `key` of each new event, which must be an `updated`."""
    events = sent.events
    sent.clear()
    assert {event.key for event in events} <= {"invoice.updated"}
    return sorted((int(event.subject), event.data[key]) for event in events)


def count_statements(write):
    with CaptureQueriesContext(connection) as queries:
        write()
    return len(queries)


@on_each_vendor
def test_each_write_path_of_a_child_updates_its_parents(sent, invoices):
    first, second = invoices
    item = Item(pk=1, invoice=first, amount=1)
    upsert = build_upsert_options() | {"update_fields": ["amount"]}
    steps = [
        (item.save, [(1, ["1"])]),
        (item.save, []),
        (lambda: Item.objects.update(role="not listed"), []),
        (lambda: Item.objects.update(amount=F("amount") + 1), [(1, ["2"])]),
        (lambda: Item.objects.bulk_update([item], ["amount"]), [(1, ["1"])]),
        (lambda: second.items.add(item), [(1, []), (2, ["1"])]),
        (lambda: Item.objects.bulk_create([Item(pk=2, invoice=first)]), [(1, ["0"])]),
        (lambda: Item.objects.bulk_create([item], ignore_conflicts=True), []),
        (
            lambda: Item.objects.bulk_create([Item(pk=2, invoice=first, amount=3)], **upsert),
            [(1, ["3"])],
        ),
        (item.delete, [(2, [])]),
        (Item.objects.all().delete, [(1, [])]),
    ]
    for index, (write, expected) in enumerate(steps):
        write()
        assert pop_lists(sent, "amounts") == expected, index


@on_each_vendor
def test_many_to_many_writes_from_either_side_update_the_parents(sent, invoices):
    first, second = invoices
    tag = Tag.objects.create(name="a")
    steps = [
        (lambda: first.tags.add(tag), [(1, ["a"])]),
        (lambda: first.tags.add(tag), []),
        (lambda: tag.invoice_set.add(second), [(2, ["a"])]),
        (lambda: Tag.objects.update(name="b"), [(1, ["b"]), (2, ["b"])]),
        (lambda: tag.invoice_set.remove(first), [(1, [])]),
        (tag.delete, [(2, [])]),
    ]
    for index, (write, expected) in enumerate(steps):
        write()
        assert pop_lists(sent, "tags") == expected, index


def test_generic_child_updates_only_the_parent_of_its_content_type(sent, track, model_factory):
    note = model_factory.define_generic_model("Note", models.TextField(), text=models.TextField())
    bill = model_factory.define_model("Bill", notes=GenericRelation(note))
    patient = model_factory.define_model("Patient", notes=GenericRelation(note))
    model_factory.create_tables()
    track(bill, "invoice", fields={"notes": "notes__text"})
    tracked_row, other_row = bill.objects.create(pk=1), patient.objects.create(pk=1)
    sent.clear()
    other_row.notes.create(text="private")
    assert pop_lists(sent, "notes") == []
    tracked_row.notes.create(text="due")
    assert pop_lists(sent, "notes") == [(1, ["due"])]


def test_commit_gives_one_updated_at_the_position_of_its_first_change(sent, invoices):
    first, second = invoices
    with transaction.atomic():
        first.items.create(amount=1)
        publish("order.placed", {}, subject=1)
        first.tags.create(name="a")
        Invoice.objects.filter(pk=1).update(total=5)
        with transaction.atomic():
            second.items.create()
            transaction.set_rollback(True)
    assert sorted(sent.summaries) == [("placed", "1"), ("updated", "1")]
    [payload] = [event.data for event in sent.events if event.key == "invoice.updated"]
    assert payload == {"id": "1", "total": "5", "tags": ["a"], "amounts": ["1"]}


@pytest.mark.parametrize("block", [transaction.atomic, unit_of_work])
def test_nested_create_and_cascading_delete_give_no_updated(sent, invoices, block):
    with block():
        invoice = Invoice.objects.create(pk=3)
        invoice.items.create(amount=1)
        invoice.tags.create(name="a")
    invoice.delete()
    assert sent.summaries == [("created", "3"), ("deleted", "3")]
    assert sent.events[0].data == {"id": "3", "total": "0", "tags": ["a"], "amounts": ["1"]}


def test_raw_sql_on_watched_children_updates_their_parent(sent, invoices):
    invoices[0].items.create()
    sent.clear()
    with watch(Item.objects.all()):
        execute_sql("UPDATE shop_item SET amount = 4")
    assert pop_lists(sent, "amounts") == [(1, ["4"])]


def commit_together(*writes):
    """Run each write in its own transaction, and commit them all at once."""
    barrier = Barrier(len(writes))

    def write_and_commit(write):
        with transaction.atomic():
            write()
            barrier.wait(20)

    run_concurrently(*(lambda write=write: write_and_commit(write) for write in writes))


@on_each_server
@pytest.mark.parametrize("level", ["read committed", "repeatable read"])
def test_concurrent_writers_of_lists_leave_a_last_event_equal_to_the_stored_state(
    sent, database, invoices, level
):
    def add_items(order):
        return lambda: [invoice.items.create(amount=1) for invoice in order]

    with use_isolation_level(database, level):
        for round_number in (1, 2, 3):
            commit_together(*[add_items(invoices), add_items(invoices[::-1])] * 2)
            latest = {event.subject: event.data["amounts"] for event in sent.events}
            assert latest == dict.fromkeys("12", ["1"] * 4 * round_number)


@on_each_server
def test_tag_renamed_while_it_is_linked_leaves_a_last_event_with_the_new_name(sent, invoices):
    # On MySQL, the foreign key check makes the two writes wait for each other.
    run = run_concurrently if connection.vendor == "mysql" else commit_together
    tag = Tag.objects.create()
    for name in "abcd":
        invoices[0].tags.clear()
        run(lambda: invoices[0].tags.add(tag), lambda name=name: Tag.objects.update(name=name))
        assert sent.events[-1].data["tags"] == [name]


def test_child_writer_does_not_deadlock_with_a_writer_that_locked_the_parent(sent, invoices):
    """The child's deferred foreign key check waits for the parent's row lock, at the commit."""

    def write_parent():
        with transaction.atomic():
            Invoice.objects.select_for_update().filter(pk=1).get()
            Invoice.objects.filter(pk=1).update(total=1)
            barrier.wait(20)
            wait_until(lambda: execute_sql("SELECT 1 FROM pg_locks WHERE NOT granted"))

    def write_child():
        with transaction.atomic():
            invoices[0].items.create(amount=2)
            barrier.wait(20)

    barrier = Barrier(2)
    run_concurrently(write_parent, write_child)
    assert [(event.data["total"], event.data["amounts"]) for event in sent.events] == [
        ("1", []),
        ("1", ["2"]),
    ]


def test_write_to_a_model_that_no_payload_lists_adds_no_statement(sent, track):
    track(Invoice, "invoice", fields={"total": "total"})
    item = Item(invoice=Invoice.objects.create())
    assert [count_statements(write) for write in (item.save, item.save, item.delete)] == [1, 1, 1]


def test_write_of_a_child_adds_at_most_1_3_times_the_statements_of_its_parent(sent, invoices):
    def count_added_statements(row, field_name):
        for value in (1, 2):  # The first write verifies the table.
            setattr(row, field_name, value)
            count = count_statements(transaction.atomic(row.save))
        return count - len(["BEGIN", "UPDATE", "COMMIT"])

    item = invoices[0].items.create()
    assert count_added_statements(item, "amount") <= 1.3 * count_added_statements(
        invoices[0], "total"
    )


@pytest.mark.slow
@parametrize_databases("postgresql", "mariadb")
def test_bulk_create_of_10_000_children_takes_statements_by_batch(sent, invoices):
    Invoice.objects.bulk_create(Invoice(pk=key) for key in range(3, 1001))
    sent.clear()
    items = [Item(invoice_id=1 + index % 1000) for index in range(10_000)]
    assert count_statements(lambda: Item.objects.bulk_create(items, batch_size=1000)) < 80
    assert pop_lists(sent, "amounts") == [(key, ["0"] * 10) for key in range(1, 1001)]
