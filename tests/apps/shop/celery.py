import os

import django
from celery import Celery, signals

from midaz_streaming.capture.unit_of_work import unit_of_work

directory = os.environ.get("CELERY_DIRECTORY")
app = Celery(broker="filesystem://" if directory else "memory://")
app.conf.broker_transport_options = dict.fromkeys(
    ("data_folder_in", "data_folder_out", "control_folder"), directory
)
app.conf.worker_enable_remote_control = False


@app.task
def write_transactions(count):
    from testproject.ledger.models import Transaction

    for _ in range(count):
        Transaction.objects.create(status="APPROVED", amount=1)


@signals.worker_init.connect
def write_before_fork(**_):
    if directory:
        django.setup()
        with unit_of_work():
            write_transactions(1)
