"""Helpers that many tests share."""

from concurrent.futures import ThreadPoolExecutor
from io import StringIO
from threading import Barrier

import pytest
from django.core.management import call_command
from django.db import connections

from testproject.ledger.models import Transaction


def parametrize_databases(*vendors):
    return pytest.mark.parametrize("database", vendors, indirect=True)


on_all_databases = parametrize_databases("postgresql", "sqlite", "mariadb", "mysql", "pgbouncer")


def build_transaction(status="APPROVED", **fields):
    return Transaction(status=status, **{"amount": 1} | fields)


def create_transaction(status="APPROVED", **fields):
    return Transaction.objects.create(status=status, **{"amount": 1} | fields)


def summarize_event(name, row):
    return name, str(row.pk)


def run_concurrently(*jobs):
    """Run the jobs at once, each on its own connection."""
    barrier = Barrier(len(jobs))

    def run_job(job):
        try:
            connections["default"].ensure_connection()
            barrier.wait()
            return job()
        finally:
            connections.close_all()

    with ThreadPoolExecutor(len(jobs)) as pool:
        return list(pool.map(run_job, jobs))


def run_command(*arguments):
    output = StringIO()
    call_command(*arguments, stdout=output)
    return output.getvalue()
