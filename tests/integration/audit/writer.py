"""Writes transactions and holders until SIGTERM. Its argument is the random seed."""

import random
import signal
import sys
from contextlib import suppress
from threading import Event

import django
from django.core.signals import request_finished, request_started
from django.db import transaction

django.setup()

from testproject.ledger import services  # noqa: E402
from testproject.ledger.models import Holder, Transaction  # noqa: E402

generator, stop = random.Random(sys.argv[1]), Event()
signal.signal(signal.SIGTERM, lambda *_: stop.set())


def get_recent_key(rows):
    """Pick among few rows, so that writers and the audit contend for them."""
    return generator.choice(
        list(rows.order_by("-created_at").values_list("pk", flat=True)[:8]) or [None]
    )


def write_like_serializer():
    request_started.send(None)
    row = Transaction.objects.create(status="APPROVED", amount=1)
    stop.wait(0.02)
    row.operations.create(type="DEBIT", account_alias="@a", amount=1)
    request_finished.send(None)


def update_transaction():
    with suppress(services.Refused, Transaction.DoesNotExist), transaction.atomic():
        settle = generator.choice([services.commit, services.cancel, services.revert])
        settle(get_recent_key(Transaction.objects.exclude(source=[])))


def get_recent_holder():
    return Holder.objects.filter(pk=get_recent_key(Holder.objects))


def generate_transfer():
    return (
        f"@{generator.randrange(50)}",
        f"@{generator.randrange(50, 100)}",
        generator.randrange(1, 100),
    )


jobs = [
    lambda: services.post(*generate_transfer()),
    lambda: services.hold(*generate_transfer()),
    write_like_serializer,
    update_transaction,
    update_transaction,
    lambda: Holder.objects.create(crm_id="a"),
    lambda: get_recent_holder().update(crm_id=generator.choice("ab")),
    lambda: get_recent_holder().update(crm_id=generator.choice("ab")),
    lambda: get_recent_holder().update(archived=generator.random() < 0.3),
    lambda: generator.random() < 0.3 and get_recent_holder().delete(),
]
while not stop.is_set():
    generator.choice(jobs)()
