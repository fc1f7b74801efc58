import json
from contextlib import suppress
from decimal import Decimal
from functools import partial
from threading import Event

import pytest
from asgiref.sync import async_to_sync
from django.core import serializers
from django.db import IntegrityError, connection, migrations, transaction
from django.db.migrations.executor import MigrationExecutor
from django.db.migrations.state import ProjectState
from django.db.models import Case, Value, When
from django.db.models.signals import post_save, pre_save
from django.test.utils import CaptureQueriesContext

import midaz_streaming
from midaz_streaming.models import OutboxEvent
from testproject.ledger.models import Operation, Transaction
from tests.apps.shop.mapping import PAYMENTS
from tests.apps.shop.models import CardPayment, Child, Payment, Proxy
from tests.support import (
    build_transaction,
    create_transaction,
    on_all_databases,
    parametrize_databases,
    run_command,
    run_concurrently,
    summarize_event,
)
from tests.writes import connect_receiver, in_and_out_of_atomic, list_park_reasons


def save_status(row, status):
    row.status = status
    row.save()


@on_all_databases
def test_status_changes_publish_the_lifecycle_events(sent):
    posted = create_transaction()
    reversal = create_transaction(parent_transaction=posted)
    approved, canceled, noted = (
        create_transaction("PENDING"),
        create_transaction("PENDING"),
        create_transaction("NOTED"),
    )
    create_transaction("CANCELED")
    save_status(approved, "APPROVED")
    save_status(canceled, "CANCELED")
    save_status(noted, "PENDING")
    for row in (posted, approved, canceled):
        row.save()
    assert sorted(sent.summaries) == sorted(
        [
            summarize_event("posted", posted),
            summarize_event("reverted", reversal),
            summarize_event("committed", approved),
            summarize_event("canceled", canceled),
        ]
    )
    assert not OutboxEvent.objects.exists()


@on_all_databases
def test_rolled_back_writes_publish_nothing(sent):
    with suppress(ZeroDivisionError), transaction.atomic():
        create_transaction()
        raise ZeroDivisionError
    with transaction.atomic():
        kept = create_transaction()
        with transaction.atomic():
            create_transaction()
            save_status(kept, "CANCELED")
            transaction.set_rollback(True)
        savepoint_id = connection.savepoint()
        save_status(kept, "CANCELED")
        save_status(kept, "APPROVED")
        midaz_streaming.publish("order.placed", {})
        transaction.savepoint_rollback(savepoint_id)
    assert sent.summaries == [summarize_event("posted", kept)]


@on_all_databases
def test_eight_stale_instances_publish_one_approval(sent):
    pk = create_transaction("PENDING").pk
    stale = [Transaction.objects.get(pk=pk) for _ in range(8)]
    run_concurrently(*(lambda row=row: save_status(row, "APPROVED") for row in stale))
    assert sent.summaries == [("committed", str(pk))]


@on_all_databases
def test_last_event_of_concurrent_saves_matches_the_row(sent):
    for _ in range(8):
        one = create_transaction("PENDING")
        other = Transaction.objects.get(pk=one.pk)
        run_concurrently(
            partial(save_status, one, "APPROVED"), partial(save_status, other, "CANCELED")
        )
        one.refresh_from_db()
        assert sorted(sent.names) == ["canceled", "committed"]
        assert sent.events[-1].data["status"]["code"] == one.status
        sent.clear()


def test_save_without_status_field_adds_no_query(sent):
    row = create_transaction("PENDING")
    row.status = "APPROVED"
    with CaptureQueriesContext(connection) as queries:
        row.save(update_fields=["description"])
    assert len(queries) == 1
    assert sent.summaries == []


@on_all_databases
def test_expression_as_status_publishes_its_stored_result(sent):
    large, small = create_transaction("PENDING", amount=500), create_transaction("PENDING")
    for row in (large, small):
        save_status(
            row, Case(When(amount__gt=100, then=Value("CANCELED")), default=Value("APPROVED"))
        )
    posted = create_transaction(Value("APPROVED"))
    assert sorted(sent.summaries) == [
        summarize_event("canceled", large),
        summarize_event("committed", small),
        summarize_event("posted", posted),
    ]


@parametrize_databases("sqlite")
def test_trigger_that_overrides_the_status_decides_the_event(sent):
    with connection.cursor() as cursor:
        cursor.execute(
            "CREATE TEMP TRIGGER review AFTER INSERT ON ledger_transaction BEGIN "
            "UPDATE ledger_transaction SET status = 'PENDING' WHERE id = NEW.id; END"
        )
    create_transaction()
    assert sent.summaries == []


@on_all_databases
def test_each_save_method_publishes_one_event(sent):
    original = create_transaction("PENDING")
    approved = {"status": "APPROVED", "amount": 1}
    created_rows = [
        Proxy.objects.create(**approved),
        Child.objects.create(**approved),
        Transaction.objects.get_or_create(description="a", defaults=approved)[0],
        Transaction.objects.update_or_create(description="b", defaults=approved)[0],
        async_to_sync(Transaction.objects.all().acreate)(**approved),
    ]
    reversal = original.reversals.create(**approved)
    pending = [create_transaction("PENDING", description=str(number)) for number in range(4)]
    child = Child.objects.create(amount=1)
    Transaction.objects.update_or_create(description="0", defaults=approved)
    save_status(Proxy.objects.get(pk=pending[1].pk), "APPROVED")
    pending[2].status = "APPROVED"
    async_to_sync(pending[2].asave)()
    async_to_sync(Transaction.objects.filter(pk=pending[3].pk).aupdate)(status="APPROVED")
    save_status(child, "APPROVED")
    assert sorted(sent.summaries) == sorted(
        [summarize_event("reverted", reversal)]
        + [summarize_event("posted", row) for row in created_rows]
        + [summarize_event("committed", row) for row in (*pending, child)]
    )


@on_all_databases
def test_save_is_a_create_only_if_no_row_was_stored(sent, configure):
    configure(**PAYMENTS)
    pending, paid = Payment.objects.create(), Payment.objects.create(phase=2)
    sent.clear()
    Payment(pk=str(pending.pk), phase=2).save()
    CardPayment(payment_ptr_id=paid.pk, phase=2).save()
    Payment(pk=999_999, phase=2).save()
    assert sorted(sent.summaries) == [summarize_event("committed", pending), ("posted", "999999")]


def test_row_inserted_concurrently_during_save_is_posted_once(sent, configure):
    configure(**PAYMENTS)
    race_results = []

    def create_first(execute, sql, *args):
        if sql.startswith("UPDATE") and not race_results:
            race_results.append(
                run_concurrently(lambda: Payment.objects.create(pk=777_777, phase=2))
            )
        return execute(sql, *args)

    with connection.execute_wrapper(create_first), pytest.raises(IntegrityError):
        Payment(pk=777_777, phase=2).save()
    assert sent.summaries == [("posted", "777777")]


@on_all_databases
def test_post_save_receiver_that_approves_publishes_committed(sent):
    def approve_row(instance, created, **_):
        if created:
            save_status(instance, "APPROVED")

    with connect_receiver(post_save, approve_row):
        row = create_transaction("PENDING")
    assert sent.summaries == [summarize_event("committed", row)]


def test_pre_save_receiver_that_approves_publishes_one_event(sent):
    row = create_transaction("PENDING")

    def approve_first(instance, **_):
        Transaction.objects.filter(pk=instance.pk).update(status="APPROVED")

    with connect_receiver(pre_save, approve_first):
        save_status(row, "APPROVED")
    assert sent.summaries == [summarize_event("committed", row)]


def test_operations_from_post_save_receiver_are_in_autocommit_event(sent):
    def add_operation(instance, **_):
        instance.operations.create(type="DEBIT", amount=1)

    with connect_receiver(post_save, add_operation):
        create_transaction()
    assert len(sent.events[0].data["operations"]) == 1


@on_all_databases
def test_payload_shows_the_committed_values(sent):
    with transaction.atomic():
        row = create_transaction(amount=0)
        for number in range(3):
            row.operations.create(type="DEBIT", amount=number)
        row.amount = Decimal("10.50")
        row.save()
    [event] = sent.events
    assert (event.key, event.data["amount"]) == ("transaction.posted", "10.5")
    assert [item["amount"]["value"] for item in event.data["operations"]] == ["0", "1", "2"]


@on_all_databases
def test_each_event_has_the_status_of_its_own_transition(sent):
    with transaction.atomic():
        row = create_transaction(status_description="at first")
        row.status_description = "paid"
        row.save()
        row.status_description = "withdrawn"
        save_status(row, "CANCELED")
    assert [(event.key, event.data["status"]) for event in sent.events] == [
        ("transaction.posted", {"code": "APPROVED", "description": "paid"}),
        ("transaction.canceled", {"code": "CANCELED", "description": "withdrawn"}),
    ]


@on_all_databases
@pytest.mark.parametrize(
    "delete", [Transaction.delete, lambda _: Transaction.objects.all().delete()]
)
def test_approval_deleted_in_same_commit_is_published_with_operations(sent, delete):
    row = create_transaction("PENDING")
    expected = [summarize_event("committed", row)]
    with transaction.atomic():
        save_status(row, "APPROVED")
        row.operations.create(type="DEBIT", amount=1)
        delete(row)
    assert not Operation.objects.exists()
    assert sent.summaries == expected
    assert len(sent.events[0].data["operations"]) == 1


def test_fixtures_and_data_migrations_publish_nothing(sent, tmp_path):
    with midaz_streaming.suppress():
        rows = json.loads(serializers.serialize("json", [create_transaction()]))
    Transaction.objects.all().delete()
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    run_command("loaddata", tmp_path / "rows.json")
    historical = (
        MigrationExecutor(connection).loader.project_state().apps.get_model("ledger.Transaction")
    )
    historical.objects.create(status="APPROVED", amount=1)
    assert historical.objects.update(status="CANCELED") == 2
    assert sent.summaries == []


def test_deserialized_save_outside_fixtures_is_published(sent):
    with midaz_streaming.suppress():
        text = serializers.serialize("json", [row := create_transaction()])

    def load_rows(*_):
        Transaction.objects.all().delete()
        next(serializers.deserialize("json", text)).save()

    migration = migrations.Migration("load_rows", "ledger")
    migration.operations = [migrations.RunPython(load_rows)]
    with connection.schema_editor() as editor:
        migration.apply(ProjectState(), editor)
    Transaction.objects.all().delete()
    connection.creation.deserialize_db_from_string(text)  # As `serialized_rollback` does.
    assert (Transaction.objects.count(), sent.summaries) == (1, [])
    load_rows()
    assert sent.summaries == [summarize_event("posted", row)]


def test_child_deserialized_before_its_parent_is_posted_once(sent):
    with midaz_streaming.suppress():
        row = Child.objects.create(status="APPROVED", amount=1)
    text = serializers.serialize("json", [row, Transaction.objects.get()])
    Transaction.objects.all().delete()
    with transaction.atomic():
        for item in serializers.deserialize("json", text):
            item.save()
    assert (sent.summaries, list_park_reasons()) == ([summarize_event("posted", row)], [])


@in_and_out_of_atomic
@pytest.mark.parametrize("names", [["instance"], ["instance", "raw", "using", "update_fields"]])
def test_pre_save_sent_again_for_concrete_model_publishes_one_event(sent, block, names):
    def resend_signal(**arguments):
        pre_save.send(Transaction, **{name: arguments[name] for name in names})

    with connect_receiver(pre_save, resend_signal, Proxy), block():
        row = Proxy.objects.create(status="APPROVED", amount=1)
    assert (sent.summaries, connection.in_atomic_block) == ([summarize_event("posted", row)], False)


def test_suppress_affects_only_its_own_thread(sent):
    inside, saved = Event(), Event()

    def write_suppressed():
        with midaz_streaming.suppress():
            inside.set()
            create_transaction()
            Transaction.objects.bulk_create([build_transaction()])
            saved.wait(10)

    def write_published():
        inside.wait(10)
        row = create_transaction()
        saved.set()
        return row

    _, row = run_concurrently(write_suppressed, write_published)
    assert sent.summaries == [summarize_event("posted", row)]


def test_suppressed_change_is_not_attributed_to_earlier_write(sent):
    with transaction.atomic():
        pending, posted = create_transaction("PENDING"), create_transaction()
        with midaz_streaming.suppress():
            save_status(pending, "APPROVED")
            Transaction.objects.filter(pk=posted.pk).update(status="CANCELED")
    assert sent.summaries == [summarize_event("posted", posted)]


@parametrize_databases("postgresql", "mariadb")
def test_manual_commit_publishes_and_manual_rollback_does_not(sent):
    transaction.set_autocommit(False)
    create_transaction()
    transaction.rollback()
    row = create_transaction()
    assert sent.summaries == []
    transaction.commit()
    assert sent.summaries == [summarize_event("posted", row)]
    transaction.set_autocommit(True)
    assert sent.summaries == [summarize_event("posted", row)]


def test_failing_on_commit_callback_does_not_drop_the_event(sent):
    with pytest.raises(ZeroDivisionError), transaction.atomic():
        transaction.on_commit(lambda: 1 / 0)
        create_transaction()
    assert sent.names == ["posted"]


@on_all_databases
def test_failed_outbox_insert_rolls_back_the_write(sent):
    def fail_outbox_insert(execute, sql, *args):
        if "outboxevent" in sql:
            raise MemoryError
        return execute(sql, *args)

    with connection.execute_wrapper(fail_outbox_insert), pytest.raises(MemoryError):
        create_transaction()
    assert not Transaction.objects.exists()
    assert sent.summaries == []
