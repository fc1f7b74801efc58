"""Jobs for a process that has an earlier release on its path: `python -P released.py JOB`."""

import os
import signal
import sys
import time
from itertools import count
from types import SimpleNamespace

import django
from django.contrib.auth import get_user_model
from django.core.management import call_command
from django.core.signals import request_started
from django.db import transaction
from django.db.models import F
from django.test import override_settings

django.setup()

import midaz_streaming  # noqa: E402
from midaz_streaming import flush, publish, tenant  # noqa: E402
from midaz_streaming.backends import Backend, Refused  # noqa: E402
from midaz_streaming.models import OutboxEvent  # noqa: E402
from testproject.ledger import services  # noqa: E402
from testproject.ledger.models import Position, Transaction  # noqa: E402
lazy from midaz_streaming.admin import history  # noqa: E402

assert midaz_streaming.__file__.startswith(os.environ["PYTHONPATH"])


class FaultyBackend(Backend):
    """Treats each event as its subject says."""

    def send(self, event, done):
        if event.subject == "refused":
            done(Refused("too large"))
        elif event.subject != "leased":
            done(ConnectionError("down"))


def run_hook(payload):
    if (payload.get("description"), payload["status"]["code"]) == ("hook", "APPROVED"):
        raise RuntimeError("broken")


def publish_orders(subject, *numbers):
    for number in numbers:
        publish("order.placed", {"n": number}, subject=subject)


def wait_until(condition):
    while not condition():
        time.sleep(0.05)


def write_unsent_rows():
    """Leave rows in each state, and die."""
    override_settings(STREAMING_BACKEND=FaultyBackend, STREAMING_PAYLOAD_HOOK=run_hook).enable()
    publish_orders("refused", 0, 1, 2)
    wait_until(OutboxEvent.objects.filter(due=None).exists)
    with tenant(""):
        publish_orders("tenant", 0)
    publish_orders("tenant", 1, 2)
    unhooked = services.post("@a", "@b", 13, description="hook")
    Transaction.objects.filter(pk=unhooked.pk).update(status="CANCELED")
    # The rows behind a parked one are blocked for at least a minute.
    wait_until(
        lambda: (
            OutboxEvent.objects.filter(due__range=((time.time() + 30) * 1000, 2**61)).count() == 5
        )
    )
    publish_orders("waiting", 0, 1, 2)
    services.revert(services.post("@a", "@b", 5, description="waiting").pk)
    with transaction.atomic():
        publish_orders("leased", 0, 1, 2)
    wait_until(lambda: OutboxEvent.objects.last().due > (time.time() + 5) * 1000)
    os.kill(os.getpid(), signal.SIGKILL)


def write_draft_and_discard():
    """Format 2 only: discard a parked event as the admin does, and die during a request."""
    call_command("migrate", "admin", verbosity=0)
    call_command("migrate", "auth", verbosity=0)
    with tenant(""):
        publish_orders("discarded \N{EURO SIGN}", 0)
    user = get_user_model().objects.create(username="maria")
    history.discarding(SimpleNamespace(user=user), OutboxEvent.objects.get())
    OutboxEvent.objects.all().delete()
    request_started.send(None)
    Transaction.objects.create(status="APPROVED", amount=1).operations.create(amount=1)
    os.kill(os.getpid(), signal.SIGKILL)


def write_continuously():
    """Write in each way until the counter's row is deleted."""
    Position.objects.create(alias="counter")
    for iteration in count():
        with transaction.atomic():
            if not Position.objects.update(total=F("total") + 1):
                break
            publish_orders("counter", int(Position.objects.get().total))
        with transaction.atomic():  # On SQLite, one that began with a read could be locked out.
            services.revert(services.post("@old", "@b", 1).pk)
        size = 1 if iteration % 10 else 150  # Large commits are stored another way.
        Transaction.objects.bulk_create(
            Transaction(status="APPROVED", amount=1) for _ in range(size)
        )
        time.sleep(0.1)
    flush()


def consume_events():
    call_command("streaming_consume", "--idle-exit", "0.5")


for app in ("midaz_streaming", "ledger", "shop"):
    call_command("migrate", app, verbosity=0, skip_checks=True)
globals()[sys.argv[1]]()
