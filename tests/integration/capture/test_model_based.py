"""Random writes, savepoints and rollbacks, compared with a small reference model."""

from copy import deepcopy
from uuid import UUID

from django.db import transaction
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

from midaz_streaming import suppress
from testproject.ledger.models import Transaction
from tests.integration.capture.test_bulk import upsert_rows
from tests.support import build_transaction, parametrize_databases

rows = Transaction.objects
keys = st.sampled_from([UUID(int=number, version=4) for number in range(4)])
statuses = st.sampled_from(["PENDING", "APPROVED", "CANCELED", "NOTED"])
batches = st.dictionaries(keys, statuses, min_size=1)


class Model:
    def __init__(self):
        self.status, self.events = {}, {}

    def apply_write(self, key, after, *, is_suppressed=False):
        before, self.status[key] = self.status.get(key), after
        names = (
            {"APPROVED": "committed", "CANCELED": "canceled"} if before else {"APPROVED": "posted"}
        )
        if after != before and after in names and not is_suppressed:
            self.events.setdefault(str(key), []).append((names[after], after))


def save(key, status):
    row = rows.filter(pk=key).first() or build_transaction(pk=key)
    row.status = status
    row.save()


class Ledger(RuleBasedStateMachine):
    def __init__(self, sent):
        super().__init__()
        rows.all().delete()
        sent.clear()
        self.sent, self.model, self.blocks = sent, Model(), []

    @rule(key=keys, status=statuses)
    def save(self, key, status):
        save(key, status)
        self.model.apply_write(key, status)

    @rule(key=keys, status=statuses)
    def save_suppressed(self, key, status):
        with suppress():
            save(key, status)
        self.model.apply_write(key, status, is_suppressed=True)

    @rule(key=keys, status=statuses)
    def update_or_create(self, key, status):
        rows.update_or_create(pk=key, defaults={"status": status, "amount": 1})
        self.model.apply_write(key, status)

    @rule(before=statuses, after=statuses)
    def update_by_status(self, before, after):
        matched = [key for key, status in self.model.status.items() if status == before]
        assert rows.filter(status=before).update(status=after) == len(matched)
        for key in matched:
            self.model.apply_write(key, after)

    @rule(key=keys, before=statuses, after=statuses)
    def update_one(self, key, before, after):
        matched = self.model.status.get(key) == before
        assert rows.filter(pk=key, status=before).update(status=after) == matched
        if matched:
            self.model.apply_write(key, after)

    @rule(batch=batches, method=st.sampled_from(["bulk_update", "ignore", "upsert"]))
    def write_in_bulk(self, batch, method):
        objs, stored = (
            [build_transaction(status, pk=key) for key, status in batch.items()],
            set(self.model.status),
        )
        if method == "bulk_update":
            assert rows.bulk_update(objs, ["status"]) == len(stored & set(batch))
        elif method == "ignore":
            rows.bulk_create(objs, ignore_conflicts=True)
        else:
            upsert_rows(Transaction, objs, ["status"], ["pk"])
        for key, status in batch.items():
            if method == "upsert" or (key in stored) == (method == "bulk_update"):
                self.model.apply_write(key, status)

    @rule(key=keys)
    def delete(self, key):
        self.compare_events()
        rows.filter(pk=key).delete()
        self.model.status.pop(key, None)

    @rule()
    def begin_block(self):
        self.compare_events()
        self.blocks.append((transaction.atomic(), deepcopy(self.model)))
        self.blocks[-1][0].__enter__()

    @precondition(lambda self: self.blocks)
    @rule(commit=st.booleans())
    def end_block(self, commit):
        block, earlier = self.blocks.pop()
        if not commit:
            transaction.set_rollback(True)
            self.model = earlier
        block.__exit__(None, None, None)
        self.compare_events()

    def compare_events(self):
        """Compare, if all is committed. Also keeps a reused key's `posted` behind older events."""
        if self.blocks:
            return
        published = {}
        for event in self.sent.events:
            published.setdefault(event.subject, []).append(
                (event.key.split(".")[1], event.data["status"]["code"])
            )
        assert published == self.model.events
        assert dict(rows.values_list("pk", "status")) == self.model.status

    def teardown(self):
        while self.blocks:
            self.end_block(commit=True)
        self.compare_events()


@parametrize_databases("postgresql", "sqlite", "mariadb")
def test_random_writes_and_rollbacks_publish_the_reference_model_events(sent):
    run_state_machine_as_test(
        lambda: Ledger(sent), settings=settings(max_examples=40, stateful_step_count=30)
    )
