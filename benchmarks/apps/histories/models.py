"""Registers the account model with a history library."""

from django.conf import settings

from testproject.ledger.models import Account

if settings.CONTENDER == "auditlog":
    from auditlog.registry import auditlog

    auditlog.register(Account)
else:
    from simple_history import register

    register(Account, app=__package__, user_db_constraint=False)
