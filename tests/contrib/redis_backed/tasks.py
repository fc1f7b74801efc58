import os
import signal
import time

import dramatiq
from django.db import transaction
from huey.contrib import djhuey

from testproject.ledger.models import Transaction
from tests.support import build_transaction, create_transaction
from tests.writes import create_operations


def create_payment(pause=0, fail=False):
    row = create_transaction()
    create_operations(row, 1)
    time.sleep(pause)
    create_operations(row, 2)
    if fail:
        raise RuntimeError("The job failed after its writes.")


huey_task = djhuey.db_task()(create_payment)
dramatiq_actor = dramatiq.actor(create_payment)


def create_payment_in_atomic():
    with transaction.atomic():
        create_payment()


def create_many_payments(count):
    Transaction.objects.bulk_create(build_transaction() for _ in range(count))


def create_payment_and_kill_process():
    create_transaction()
    os.kill(os.getpid(), signal.SIGKILL)
