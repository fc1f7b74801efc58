"""A write reaches the same rows, and succeeds or fails in the same way, as with the app off."""

from contextlib import contextmanager
from uuid import uuid4

import pytest
from django.core.management import CommandError
from django.db import connection, models, transaction
from django.db.models import F, Value
from django.db.models.functions import UUID4, Concat, Lower
from django.test.utils import CaptureQueriesContext

from testproject.ledger.models import Transaction
from tests.apps.shop.models import Customer, Invoice, Tag
from tests.conftest import use_database
from tests.support import (
    create_transaction,
    parametrize_databases,
    run_command,
    run_concurrently,
    summarize_event,
)
from tests.writes import execute_sql, in_and_out_of_atomic, list_park_reasons, on_each_vendor


def create_counter_model(factory, **extra_fields):
    return factory.define_model("Counter", n=models.IntegerField(default=0), **extra_fields)


@contextmanager
def use_restricted_role(*revoked_privileges):
    """Act as a role that has every privilege but these, and to which row security applies."""
    execute_sql("CREATE ROLE restricted_writer")
    try:
        execute_sql("GRANT ALL ON ALL TABLES IN SCHEMA public TO restricted_writer")
        execute_sql("GRANT ALL ON ALL SEQUENCES IN SCHEMA public TO restricted_writer")
        for privilege in revoked_privileges:
            execute_sql(f"REVOKE {privilege} FROM restricted_writer")
        execute_sql("SET ROLE restricted_writer")
        yield
    finally:
        execute_sql("RESET ROLE")
        execute_sql("DROP OWNED BY restricted_writer")
        execute_sql("DROP ROLE restricted_writer")


@pytest.fixture
def secured_model(sent, track, model_factory, configure):
    """Its policies allow deleting any row, and updating only the rows where `n` is 0."""
    configure(STREAMING_TENANT_CONTEXT=None)
    model = create_counter_model(model_factory)
    model_factory.create_tables()
    track(model, "counter", fields={"n": "n"})
    execute_sql("ALTER TABLE temporary_counter ENABLE ROW LEVEL SECURITY")
    for command, condition in (("SELECT", "true"), ("DELETE", "true"), ("UPDATE", "n = 0")):
        execute_sql(
            f"CREATE POLICY p_{command} ON temporary_counter FOR {command} USING ({condition})"
        )
    model.objects.bulk_create(model(pk=key, n=1) for key in (1, 2, 3))
    sent.clear()
    return model


def test_delete_of_rows_that_a_policy_does_not_let_us_lock_publishes_each(sent, secured_model):
    with use_restricted_role():
        assert secured_model(pk=1).delete()[0] == 1
        assert secured_model.objects.filter(n=1).delete()[0] == 2
    assert sorted(sent.summaries) == [("deleted", key) for key in "123"]


@pytest.mark.parametrize("event_name", ["updated", "deleted"])
def test_unfiltered_write_reaches_rows_that_a_policy_hides(sent, secured_model, event_name):
    execute_sql("ALTER POLICY p_SELECT ON temporary_counter USING (id = 1)")
    execute_sql("ALTER POLICY p_UPDATE ON temporary_counter USING (true)")
    rows = secured_model.objects.all()
    with use_restricted_role():
        row_count = rows.update(n=5) if event_name == "updated" else rows.delete()[0]
    assert row_count == 3
    assert sent.summaries == [(event_name, "1")]
    assert list_park_reasons() == ["unreadable"]


def test_unlocked_row_that_another_connection_deletes_first_is_published_once(sent, secured_model):
    def delete_first(execute, sql, *args):
        if sql.startswith("DELETE"):
            run_concurrently(secured_model(pk=2).delete)
        return execute(sql, *args)

    with use_restricted_role(), connection.execute_wrapper(delete_first):
        assert secured_model.objects.all().delete()[0] == 2
    assert sorted(sent.summaries) == [("deleted", key) for key in "123"]


@in_and_out_of_atomic
def test_database_cascade_needs_no_update_privilege(sent, track, model_factory, block):
    parent = model_factory.define_model("Parent")
    child = create_counter_model(model_factory, parent=models.ForeignKey(parent, models.DB_CASCADE))
    model_factory.create_tables()
    track(child, "counter", fields={"n": "n"})
    rows = [child.objects.create(parent=parent.objects.create()) for _ in range(2)]
    sent.clear()
    with use_restricted_role("UPDATE ON temporary_parent, temporary_counter"), block():
        assert rows[0].parent.delete()[0] == 1
        assert parent.objects.all().delete()[0] == 1
    assert sent.summaries == [summarize_event("deleted", row) for row in rows]


@parametrize_databases("postgresql", "sqlite")
def test_random_subquery_in_a_joined_filter_is_evaluated_once(sent, track):
    track(Invoice, "invoice", fields={"total": "total"})
    customer = Customer.objects.create()
    Invoice.objects.bulk_create(Invoice(customer=customer) for _ in range(100))
    sent.clear()
    sample = Invoice.objects.order_by("?")[:10]
    assert Invoice.objects.filter(customer__archived=False, pk__in=sample).update(total=-1) == 10
    changed_rows = Invoice.objects.filter(total=-1)
    assert sorted(sent.summaries) == sorted(summarize_event("updated", row) for row in changed_rows)


@pytest.mark.slow
@parametrize_databases("postgresql", "mariadb", "mysql")
def test_shift_of_a_unique_column_in_30_001_rows_is_one_statement(sent, track, model_factory):
    deferrable = models.Deferrable.IMMEDIATE if connection.vendor == "postgresql" else None
    constraint = models.UniqueConstraint(fields=["n"], name="unique_n", deferrable=deferrable)
    model = create_counter_model(model_factory, meta={"constraints": [constraint]})
    model_factory.create_tables()
    values = ",".join(f"({number})" for number in range(30_001))
    execute_sql(f"INSERT INTO temporary_counter (n) VALUES {values}")
    track(model, "counter", facts={"updated": None, "last": models.Q(n=30_001)})
    with CaptureQueriesContext(connection) as queries:
        assert model.objects.order_by("-n").update(n=F("n") + 1) == 30_001
    assert sum(query["sql"].startswith("UPDATE") for query in queries) == 1
    assert sent.summaries == [summarize_event("last", model.objects.get(n=30_001))]


@on_each_vendor
def test_model_with_two_tracked_parents_whose_keys_differ(sent, track, model_factory):
    left = model_factory.define_model(
        "Left", left_id=models.IntegerField(primary_key=True), a=models.IntegerField(default=0)
    )
    other = model_factory.define_model(
        "Other", other_id=models.IntegerField(primary_key=True), b=models.IntegerField(default=0)
    )
    both = model_factory.define_model("Both", left, other)
    model_factory.create_tables()
    track(left, "left", fields={"a": "a"})
    track(other, "other", fields={"b": "b"})
    for number in (1, 2, 3):
        both.objects.create(left_id=number, other_id=number + 2)
    sent.clear()
    assert both.objects.filter(left_id__gt=1).update(a=1, b=1) == 2
    assert both.objects.filter(other_id=3).delete()[0] == 3
    assert sorted((event.key, event.subject) for event in sent.events) == [
        ("left.deleted", "1"),
        *[("left.updated", key) for key in "23"],
        ("other.deleted", "3"),
        *[("other.updated", key) for key in "45"],
    ]


@on_each_vendor
@pytest.mark.parametrize("is_primary_key", [True, False], ids=["primary_key", "mapped_id"])
def test_changed_id_deletes_the_old_and_creates_the_new(sent, track, model_factory, is_primary_key):
    model = create_counter_model(
        model_factory, sku=models.CharField(max_length=9, primary_key=is_primary_key)
    )
    model_factory.create_tables()
    track(model, "product", fields={"id": "sku", "n": "n"})
    model.objects.bulk_create([model(sku="A"), model(sku="B")])
    sent.clear()
    assert model.objects.filter(sku="A").update(sku="NEW", n=1) == 1
    assert model.objects.filter(sku="B").update(sku=Concat("sku", Value("2"))) == 1
    assert model.objects.update(sku=F("sku")) == 2
    assert sorted((event.key, event.subject, event.data) for event in sent.events) == [
        ("product.created", "B2", {"id": "B2", "n": 0}),
        ("product.created", "NEW", {"id": "NEW", "n": 1}),
        ("product.deleted", "A", {"id": "A"}),
        ("product.deleted", "B", {"id": "B"}),
    ]


@on_each_vendor
def test_changed_key_of_approved_transaction_is_parked_and_not_posted_again(sent):
    with transaction.atomic():
        approved, pending = create_transaction(), create_transaction(status="PENDING")
    assert sent.summaries == [summarize_event("posted", approved)]
    sent.clear()
    assert Transaction.objects.filter(pk=pending.pk).update(id=uuid4()) == 1
    assert list_park_reasons() == []
    assert Transaction.objects.filter(pk=approved.pk).update(id=uuid4()) == 1
    assert list_park_reasons() == ["unreadable"]
    with pytest.raises(CommandError, match="1 still can't be sent"):
        run_command("streaming_requeue")
    assert list_park_reasons() == ["unreadable"]
    assert sent.events == []


def test_requeue_of_row_with_empty_key_runs_the_payload_hook(sent, track, model_factory):
    model = create_counter_model(
        model_factory, sku=models.CharField(max_length=9, primary_key=True)
    )
    model_factory.create_tables()
    replacements = []
    track(
        model,
        "product",
        fields={"id": Value("only"), "n": "n"},
        payload_hook=lambda payload: payload.update(n=replacements.pop()),
    )
    model.objects.create(n=7)
    assert list_park_reasons() == ["hook"]
    replacements.append(0)
    run_command("streaming_requeue")
    assert [event.data["n"] for event in sent.events] == [0]


def test_volatile_expression_as_the_new_key_is_published_under_the_stored_key(
    sent, track, model_factory
):
    model = create_counter_model(
        model_factory, id=models.UUIDField(primary_key=True, default=uuid4)
    )
    model_factory.create_tables()
    track(model, "counter")
    old_row = model.objects.create()
    sent.clear()
    model.objects.update(id=UUID4())
    assert sorted(sent.summaries) == [
        summarize_event("created", model.objects.get()),
        summarize_event("deleted", old_row),
    ]


@on_each_vendor
def test_each_save_of_an_auto_created_through_model_is_published(sent, track):
    through = Invoice.tags.through
    track(through, "tagging", fields={"tag": "tag"})
    invoice, tags = Invoice.objects.create(), [Tag.objects.create() for _ in range(3)]
    through.objects.create(invoice=invoice, tag=tags[0])
    through.objects.get_or_create(invoice=invoice, tag=tags[1])
    through(invoice=invoice, tag=tags[2]).save()
    assert sorted(sent.summaries) == sorted(
        summarize_event("created", row) for row in through.objects.all()
    )


@on_each_vendor
def test_expression_as_the_key_of_a_new_row_gives_an_event_or_parks_one(sent, track, model_factory):
    model = create_counter_model(
        model_factory, sku=models.CharField(max_length=9, primary_key=True)
    )
    model_factory.create_tables()
    track(model, "product")
    model.objects.bulk_create([model(sku=Lower(Value("A")))])
    model.objects.create(sku=Lower(Value("B")))
    assert sorted(model.objects.values_list("sku", flat=True)) == ["a", "b"]
    if connection.features.can_return_columns_from_insert:
        assert sorted(sent.summaries) == [("created", "a"), ("created", "b")]
    else:
        assert (sent.summaries, list_park_reasons()) == ([], ["unreadable"] * 2)


@on_each_vendor
@pytest.mark.parametrize("is_process_running", [False, True], ids=["new_code", "dropped_column"])
def test_writes_succeed_while_the_table_lacks_a_mapped_column(
    sent, track, model_factory, is_process_running
):
    model = create_counter_model(model_factory, added=models.IntegerField(default=0))
    model_factory.create_tables()
    track(model, "counter", fields={"n": "n", "added": "added"})
    execute_sql("INSERT INTO temporary_counter (id, n, added) VALUES (1, 0, 0), (2, 0, 0)")
    if is_process_running:
        model.objects.update(n=0)
    execute_sql("ALTER TABLE temporary_counter DROP COLUMN added")
    if is_process_running:
        assert model.objects.filter(pk=1).update(n=1) == 1
    with transaction.atomic():
        assert model.objects.filter(pk=1).update(n=2) == 1
        model(pk=1, n=3).save(update_fields=["n"])
        assert model.objects.filter(pk=2).delete()[0] == 1
    assert execute_sql("SELECT id, n FROM temporary_counter") == [(1, 3)]
    assert sent.summaries == [("deleted", "2")]
    assert set(list_park_reasons()) == {"unreadable"}

    execute_sql("ALTER TABLE temporary_counter ADD COLUMN added integer NOT NULL DEFAULT 7")
    run_command("streaming_requeue")
    assert (sent.events[-1].key, sent.events[-1].data) == (
        "counter.updated",
        {"id": "1", "n": 3, "added": 7},
    )


@parametrize_databases("sqlite")
def test_sqlite_with_the_isolation_level_option_publishes_autocommit_writes(sent, database):
    with use_database("default", database, OPTIONS={"isolation_level": None}):
        row = create_transaction()
        assert sent.summaries == [summarize_event("posted", row)]


def test_refused_delete_then_a_write_to_an_unmapped_column_publishes_nothing(
    sent, track, model_factory
):
    model = create_counter_model(model_factory, remark=models.IntegerField(default=0))
    model_factory.create_tables()
    track(model, "counter", fields={"n": "n"})
    model.objects.create()
    sent.clear()
    execute_sql("CREATE RULE refuse AS ON DELETE TO temporary_counter DO INSTEAD NOTHING")
    with transaction.atomic():
        assert model.objects.all().delete()[0] == 0
        model.objects.update(remark=1)
    assert (sent.summaries, list_park_reasons()) == ([], [])


@in_and_out_of_atomic
def test_writes_to_a_view_with_an_outer_join_are_published(sent, track, model_factory, block):
    create_counter_model(model_factory)
    model_factory.create_tables()
    view = model_factory.define_model("View", n=models.IntegerField())
    execute_sql("""
        CREATE VIEW temporary_view AS SELECT c.id, c.n FROM temporary_counter c
            LEFT JOIN temporary_counter other ON other.id = -c.id;
        CREATE OR REPLACE FUNCTION write_counter() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            DELETE FROM temporary_counter WHERE id = OLD.id;
            IF TG_OP = 'DELETE' THEN RETURN OLD; END IF;
            INSERT INTO temporary_counter VALUES (NEW.id, NEW.n);
            RETURN NEW;
        END $$;
        CREATE TRIGGER write_counter INSTEAD OF INSERT OR UPDATE OR DELETE ON temporary_view
            FOR EACH ROW EXECUTE FUNCTION write_counter()
    """)
    track(view, "counter", fields={"n": "n"})
    row = view.objects.create(pk=1, n=1)
    row.n = 2
    for write in (row.save, lambda: view.objects.update(n=3), view.objects.all().delete):
        with block():
            write()
    assert [(event.key, event.data.get("n")) for event in sent.events] == [
        ("counter.created", 1),
        ("counter.updated", 2),
        ("counter.updated", 3),
        ("counter.deleted", None),
    ]
