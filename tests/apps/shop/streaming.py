"""Handlers for the consumers that tests start. An event's data says how its handler behaves."""

import asyncio
import os
import time
from collections import Counter
from contextlib import suppress

from django.db import IntegrityError, connection, transaction

from midaz_streaming import DeadLetter, EventType, handler, register
from midaz_streaming.context import get_current_tenant
from tests.apps.shop.models import Currency, Effect

PLACED = "An order was placed."
register(EventType("order", "placed", description=PLACED))
_attempt_counts = Counter()


def run_job(event):
    _attempt_counts[event.source, event.id] += 1
    if log := os.environ.get("HANDLER_LOG"):
        with open(log, "a") as file:
            print(event.id, file=file)
    group = os.environ.get("STREAMING_CONSUMER_GROUP", "")
    effect = Effect.objects.create(name=f"{group} {event.source} {event.id} {get_current_tenant()}")
    time.sleep(event.data.get("sleep", 0))
    if _attempt_counts[event.source, event.id] <= event.data.get("fail", 0) and not os.environ.get(
        "FIXED"
    ):
        raise RuntimeError(f"failed on postgres://app:hunter2@db with {event.data}")
    if (outage_file := event.data.get("outage_file")) and os.path.exists(outage_file):
        raise ConnectionError("the service is down")
    for code in event.data.get("locks", ()):
        _lock_currency(code)
    match event.data.get("fault"):
        case "permanent":
            raise DeadLetter("no such account")
        case "exit":
            raise SystemExit(3)
        case "integrity":
            Effect.objects.create(id=effect.id)
        case "deferred":
            Effect.objects.create(currency_id=404)
        case "swallowed":
            with suppress(IntegrityError), connection.cursor() as cursor:
                cursor.execute("INSERT INTO shop_effect (id, name) VALUES (%s, '')", [effect.id])
        case "on_commit":
            transaction.on_commit(lambda: 1 / 0)


def _lock_currency(code):
    with connection.cursor() as cursor:
        if connection.vendor == "postgresql":
            cursor.execute("SET LOCAL lock_timeout = 200")
            cursor.execute("SET LOCAL deadlock_timeout = 20")
        else:
            cursor.execute("SET innodb_lock_wait_timeout = 1")
    Currency.objects.filter(pk=code).update(code="new")
    time.sleep(0.03)


handler("job.*")(run_job)


@handler("unread.thing")
def record_without_parsing(event):
    Effect.objects.create(name=f"- {event.source} {event.id}")


@handler("awaited.bare")
async def run_job_async(event):
    await asyncio.sleep(0.01)
    await Effect.objects.acreate(name=f"- {event.source} {event.id} {get_current_tenant()}")
    if event.data.get("fail"):
        raise RuntimeError


# A synchronous decorator hides that the handler is a coroutine function.
handler("awaited.wrapped")(lambda event: run_job_async(event))


@handler("bulk.item", batch=True)
def run_jobs(events):
    for event in events:
        run_job(event)
    if log := os.environ.get("HANDLER_LOG"):
        with open(log, "a") as file:
            print(f"batch of {len(events)}", file=file)


@handler("versioned.thing", version=2)
def run_second_version(event):
    run_job(event)
