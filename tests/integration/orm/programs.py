"""Programs of ORM calls, and an interpreter that records what a project can observe of them.

A program is a list of steps. A step is a tuple: a method name of `Interpreter`, then its arguments.
"""

from contextlib import suppress

from django.conf import settings
from django.db import DatabaseError, IntegrityError, connection, transaction
from django.db.models import Case, F, Model, Value, When
from django.db.models.signals import post_save, pre_save
from hypothesis import strategies as st

from tests.apps.bank.models import Leg, Transfer
from tests.apps.shop.models import Effect
from tests.writes import build_upsert_options, connect_receiver, execute_sql

STORED = {"a": "PENDING", "b": "PENDING", "c": "APPROVED"}
SIGNALS = {"pre_save": pre_save, "post_save": post_save}


def build_step(name, *arguments):
    """An argument is a strategy, or the values to choose from."""
    strategies = (
        st.sampled_from(element) if isinstance(element, tuple) else element for element in arguments
    )
    return st.tuples(st.just(name), *strategies)


names = st.sampled_from("abcde")
name_lists = st.lists(names, min_size=1, max_size=3, unique=True)
statuses = ("APPROVED", "CANCELED", "PENDING")
saves = st.one_of(
    build_step("create_row", names, statuses),
    build_step("save", names, statuses, (None, ["status"], ["amount"])),
    build_step("save_with_key", (1, 2, 50), statuses),
    build_step("get_or_create", names, statuses),
    build_step("update_or_create", names, statuses),
)
calls = st.one_of(
    saves,
    build_step("update_rows", name_lists, (*statuses, "toggled", None)),
    build_step("update_in_bulk", name_lists, statuses, (None, 1)),
    build_step("create_in_bulk", name_lists, statuses, ("plain", "ignore", "upsert"), (None, 1)),
    build_step("delete_row", names),
    build_step("add_operation", names),
    build_step("run_other_action", ("on_commit", "fail", "fail_in_sql", "read")),
)
behaviours = (
    "raise_error",
    "resave_instance",
    "update_instance",
    "catch_integrity_error",
    "open_durable_block",
    "delete_instance",
)


def build_blocks(inner):
    body = st.lists(inner, min_size=1, max_size=4)
    return st.one_of(
        build_step("run_atomic_block", (True, False), ("commit", "raise", "set_rollback"), body),
        build_step("run_in_savepoint", ("commit", "rollback"), body),
        build_step(
            "run_with_receiver",
            tuple(SIGNALS),
            behaviours,
            st.lists(saves | inner, min_size=1, max_size=3),
        ),
        build_step("catch_errors", body),
    )


steps = calls | build_blocks(calls | build_blocks(calls | build_blocks(calls)))
manual_steps = build_step(
    "run_manual_transaction", ("commit", "rollback"), st.lists(steps, min_size=1, max_size=3)
)
programs = st.lists(steps | steps | manual_steps, min_size=2, max_size=6)


class ProgramError(Exception):
    pass


def describe_value(value):
    if isinstance(value, Model):
        return value.pk, value._state.adding, getattr(value, "status", None)
    return (
        [describe_value(element) for element in value] if isinstance(value, list | tuple) else value
    )


class Interpreter:
    def __init__(self, program):
        self.trace = []
        self.loaded = {
            name: Transfer.objects.create(reference=name, status=status)
            for name, status in STORED.items()
        }
        with (
            connect_receiver(pre_save, self.record_signal, Transfer),
            connect_receiver(post_save, self.record_signal, Transfer),
        ):
            for element in program:
                self.catch_errors([element])
                self.trace.append(("autocommit", transaction.get_autocommit()))
        connection.close()  # Only what was committed is left.
        for model in (Transfer, Leg, Effect):
            self.trace += model.objects.order_by("pk").values_list()

    def record_signal(self, instance, created=None, **_):
        self.trace.append(
            ("signal", describe_value(instance), created, transaction.get_autocommit())
        )

    def run_steps(self, body):
        for name, *arguments in body:
            self.trace.append((name, describe_value(getattr(self, name)(*arguments))))

    def get_instance(self, name):
        """The same object each time, however stale it has become."""
        return self.loaded.setdefault(name, Transfer(reference=name))

    def catch_errors(self, body):
        try:
            self.run_steps(body)
        except Exception as error:
            self.trace.append(("raised", type(error)))

    def run_atomic_block(self, savepoint, outcome, body):
        with transaction.atomic(savepoint=savepoint):
            self.run_steps(body)
            if outcome == "raise":
                raise ProgramError
            if outcome == "set_rollback":
                transaction.set_rollback(True)
            return transaction.get_rollback()

    def run_in_savepoint(self, outcome, body):
        name = connection.savepoint()
        self.run_steps(body)
        getattr(transaction, f"savepoint_{outcome}")(name)

    def run_manual_transaction(self, outcome, body):
        transaction.set_autocommit(False)
        try:
            self.catch_errors(body)
            getattr(transaction, outcome)()
        finally:
            transaction.rollback()
            transaction.set_autocommit(True)

    def run_with_receiver(self, signal, behaviour, body):
        def handle_signal(instance, **_):
            if not active_calls:
                active_calls.append(True)
                try:
                    getattr(self, behaviour)(instance)
                finally:
                    active_calls.clear()

        active_calls = []
        with connect_receiver(SIGNALS[signal], handle_signal, Transfer):
            self.run_steps(body)

    def raise_error(self, instance):
        Effect.objects.create(name="before the failure")
        raise ProgramError

    def resave_instance(self, instance):
        instance.status = "APPROVED"
        instance.save()

    def update_instance(self, instance):
        Transfer.objects.filter(reference=instance.reference).update(status="CANCELED")

    def catch_integrity_error(self, instance):
        with suppress(IntegrityError):
            Effect.objects.create(name=None)

    def open_durable_block(self, instance):
        with transaction.atomic(durable=True):
            Effect.objects.create(name="durable")

    def delete_instance(self, instance):
        self.delete_row(instance.reference)

    def create_row(self, name, status):
        self.loaded[name] = Transfer.objects.create(reference=name, status=status)
        return self.loaded[name]

    def save(self, name, status, fields):
        row = self.get_instance(name)
        row.status, row.amount = status, row.amount + 1
        return row.save(update_fields=fields), row

    def save_with_key(self, key, status):
        Transfer(pk=key, reference=f"key {key}", status=status).save()

    def get_or_create(self, name, status):
        return Transfer.objects.get_or_create(reference=name, defaults={"status": status})

    def update_or_create(self, name, status):
        return Transfer.objects.update_or_create(reference=name, defaults={"status": status})

    def update_rows(self, references, status):
        if status == "toggled":
            status = Case(
                When(status="APPROVED", then=Value("CANCELED")), default=Value("APPROVED")
            )
        rows = Transfer.objects.filter(reference__in=references)
        return rows.update(status=status, amount=F("amount") + 1)

    def update_in_bulk(self, references, status, size):
        rows = [self.get_instance(name) for name in references]
        for row in rows:
            row.status = status
        return Transfer.objects.bulk_update(rows, ["status"], batch_size=size)

    def create_in_bulk(self, references, status, mode, size):
        options = {
            "plain": {},
            "ignore": {"ignore_conflicts": True},
            "upsert": build_upsert_options("reference"),
        }
        rows = [Transfer(reference=name, status=status) for name in references]
        # With conflict options, the app inserts row by row on MySQL, where each conflicting row
        # then consumes an auto-increment value. Django does the same with `batch_size=1`.
        has_returning = connection.features.can_return_rows_from_bulk_insert
        if mode != "plain" and not has_returning and not settings.STREAMING_ENABLED:
            size = 1
        return Transfer.objects.bulk_create(rows, batch_size=size, **options[mode])

    def delete_row(self, name):
        return Transfer.objects.filter(reference=name).delete()

    def add_operation(self, name):
        return Transfer.objects.get(reference=name).operations.create(amount=1)

    def run_other_action(self, action):
        if action == "on_commit":
            transaction.on_commit(lambda: self.trace.append("on_commit"))
        elif action == "fail":
            raise ProgramError
        elif action == "fail_in_sql":
            with suppress(DatabaseError):
                execute_sql("SELECT * FROM no_such_table")
        return list(Transfer.objects.order_by("pk"))
