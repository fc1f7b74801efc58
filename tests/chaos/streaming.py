"""The tracked invoice, and a handler that depends on a slow and unreliable service."""

import os
import random
import time

from django.db import connection

from midaz_streaming import handler, track
from tests.chaos.models import Invoice

track(Invoice, "invoice", fields={"name": "name", "lines": "lines"})


def call_dependency():
    time.sleep(random.uniform(0, 0.002))
    if os.path.exists(os.environ["CHAOS_OUTAGE_FILE"]) or random.random() < 0.02:
        raise ConnectionError("The dependency did not respond.")


@handler("transaction.*", source="ledger")
def record_handled_event(event):
    with connection.cursor() as cursor:
        cursor.execute("INSERT INTO chaos_handled (id) VALUES (%s)", [event.id])
    call_dependency()
