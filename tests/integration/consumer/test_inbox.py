import time
from contextlib import contextmanager, suppress
from functools import wraps

import pytest
from django.db import IntegrityError, connections, transaction
from django.db.models import F
from django.test.utils import CaptureQueriesContext
from psycopg import IsolationLevel

from midaz_streaming import InvalidEvent, handler
from midaz_streaming.consumer.inbox import Inbox, InboxUnavailableError
from midaz_streaming.consumer.registry import HandlerRegistry
from midaz_streaming.models import InboxMark
from midaz_streaming.testing import build_event, deliver
from tests.apps.shop.models import Effect
from tests.conftest import use_database
from tests.support import on_all_databases, parametrize_databases, run_concurrently

DAY_MS = 86_400_000


@on_all_databases
def test_concurrent_consumers_handle_event_once(database):
    event = build_event("job.done", {"sleep": 0.05})
    assert sorted(run_concurrently(*[lambda: deliver(event)] * 4)) == [False, False, False, True]
    assert Effect.objects.count() == 1


@on_all_databases
def test_inbox_prunes_only_when_retention_is_set(database, configure):
    old, recent = build_event("job.done"), build_event("job.done")
    for event, days in ((old, 2), (recent, 29)):
        deliver(event)
        InboxMark.objects.update(created=F("created") - days * DAY_MS)
    inbox = Inbox("")
    assert (inbox.prune_records(), deliver(old)) == (0, False)
    configure(STREAMING_CONSUMER_INBOX_RETENTION_DAYS=30)
    assert (inbox.prune_records(), deliver(old), deliver(recent)) == (1, True, False)


def test_registry_selects_handlers_by_key_source_and_version():
    registry = HandlerRegistry()
    registry.handler("transaction.*", " transaction.posted", source="ledger")(print)
    registry.handler("*.config_changed", version=None)(repr)

    def find_functions(key, **options):
        return [match.function for match in registry.find_handlers(build_event(key, **options))]

    assert find_functions("transaction.posted") == [print]
    assert (
        find_functions("transaction.posted", source="lender")
        == find_functions("transaction_route.created")
        == []
    )
    assert find_functions("balance.config_changed", schema_version="3.0.0") == [repr]
    assert find_functions("balance.config-changed") == []


def test_invalid_handler_is_rejected_with_cause():
    def generate_nothing(event):
        yield

    @transaction.atomic
    async def await_nothing(event):
        pass

    outer_wrapper = wraps(await_nothing)(lambda event: await_nothing(event))
    for register_handler, error_type, message in (
        (lambda: handler(print), TypeError, "Name the events"),
        (lambda: handler("posted"), InvalidEvent, "not an event key"),
        (lambda: handler("a.b", source="Ledger"), ValueError, "lower-case"),
        (lambda: handler("a.b", version="2"), TypeError, "a whole number"),
        (lambda: handler("a.b")(generate_nothing), TypeError, "can't contain yield"),
        (lambda: handler("a.b")(transaction.atomic(generate_nothing)), TypeError, "yield"),
        (lambda: handler("a.b")(await_nothing), TypeError, "Remove @transaction.atomic"),
        (lambda: handler("a.b")(outer_wrapper), TypeError, "Remove @transaction.atomic"),
    ):
        with pytest.raises(error_type, match=message):
            register_handler()


def run_handler(function, *events, batch=False):
    registry = HandlerRegistry()
    registry.handler("*", batch=batch)(function)
    return Inbox("group").handle(events or [build_event("job.done")], registry.handlers)


def read_setting(setting):
    with connections["default"].cursor() as cursor:
        cursor.execute(f"SHOW {setting}")
        return cursor.fetchone()[0]


@parametrize_databases("postgresql", "sqlite", "mariadb", "mysql")
def test_batch_handler_receives_only_new_events(database):
    events, calls = [build_event("job.done", id=str(number)) for number in range(9)], []
    for batch in (events[2:5], events + events[:2], events):
        time.sleep(0.002)
        run_handler(
            lambda received: calls.append([event.id for event in received]), *batch, batch=True
        )
    assert calls == [list("234"), list("015678")]


@parametrize_databases("postgresql", "sqlite", "mariadb", "mysql")
def test_inbox_record_from_earlier_release_marks_duplicate(database):
    InboxMark.objects.create(id="2203dacb98364993899a0bc7670cda34", created=time.time() * 1000)
    assert run_handler(pytest.fail, build_event("job.done", id="e1", source="ledger")) == 0


def test_inbox_adds_one_statement_and_keeps_commit_durability(database):
    calls = []
    with CaptureQueriesContext(connections["default"]) as queries:
        run_handler(lambda event: calls.append(read_setting("synchronous_commit")))
    assert calls == ["on"]
    assert [query["sql"].split()[0] for query in queries] == (["BEGIN", "INSERT", "SHOW", "COMMIT"])


@parametrize_databases("postgresql", "sqlite", "mariadb", "mysql")
@pytest.mark.parametrize("failure_mode", ["orm", "rollback"])
def test_database_error_caught_by_handler_fails_event(database, failure_mode):
    def catch_database_error(event):
        effect = Effect.objects.create()
        if failure_mode == "orm":
            with suppress(IntegrityError):
                Effect.objects.create(id=effect.id)
        else:  # As MySQL does by itself to the loser of a deadlock.
            connections["default"].cursor().execute("ROLLBACK")

    with pytest.raises(transaction.TransactionManagementError, match="caught a database error"):
        run_handler(catch_database_error)
    assert not (Effect.objects.exists() or InboxMark.objects.exists())


def test_failing_inbox_insert_raises_unavailable_error(database):
    with connections["default"].cursor() as cursor:
        cursor.execute("SET default_transaction_read_only = on")
    with pytest.raises(InboxUnavailableError) as raised:
        run_handler(pytest.fail)
    assert "read-only" in str(raised.value.__cause__)


def test_handlers_keep_the_configured_isolation_level(database):
    calls = []
    with use_database(
        "default", database, OPTIONS={"isolation_level": IsolationLevel.SERIALIZABLE}
    ):
        run_handler(lambda event: calls.append(read_setting("transaction_isolation")))
    assert calls == ["serializable"]


@parametrize_databases("postgresql", "sqlite")
@pytest.mark.parametrize("key", ["awaited.bare", "awaited.wrapped"])
def test_async_handler_completes_inside_inbox_transaction(database, key):
    with pytest.raises(RuntimeError):
        deliver(build_event(key, {"fail": 1}, id="e1"))
    assert not Effect.objects.exists()
    event = build_event(key, id="e1", tenant_id="acme")
    assert [deliver(event), deliver(event)] == [True, False]
    assert Effect.objects.get().name == "- ledger e1 acme"


def test_wrapped_generator_is_not_recorded_as_handled(database):
    def generate_nothing(event):
        yield

    with pytest.raises(TypeError, match="can't contain yield"):
        run_handler(lambda event: generate_nothing(event))
    assert not InboxMark.objects.exists()


def test_handlers_run_in_their_tenants_context(database, configure):
    @contextmanager
    def enter_context(tenant_id):
        with connections["default"].cursor() as cursor:
            cursor.execute("SELECT set_config('app.tenant', %s, true)", [tenant_id])
        yield

    configure(STREAMING_TENANT_CONTEXT=enter_context)
    events, calls = [build_event("job.done", tenant_id=name) for name in "aba"], []
    run_handler(
        lambda received: calls.append((read_setting("app.tenant"), len(received))),
        *events,
        batch=True,
    )
    run_handler(
        lambda event: calls.append(read_setting("app.tenant")), build_event("a.b", tenant_id="c")
    )
    assert calls == [("a", 2), ("b", 1), "c"]
