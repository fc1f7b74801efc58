import time

from tests.apps.shop.celery import app


@app.task
def write_payment(pause=0):
    from testproject.ledger.models import Transaction

    row = Transaction.objects.create(status="APPROVED", amount=3)
    row.operations.create(amount=1)
    time.sleep(pause)
    row.operations.create(amount=2)
