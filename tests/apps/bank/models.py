"""A small ledger with integer keys, so that two tenants can each have a row 1."""

from datetime import UTC, datetime
from uuid import uuid4

from django.db import models

TRANSFERS = {"STREAMING_TRANSACTION_MODEL": "bank.Transfer"}


class Transfer(models.Model):
    reference = models.CharField(max_length=40, unique=True, default=uuid4)
    tenant = models.CharField(max_length=20, default="")
    parent_transaction = models.ForeignKey("self", models.CASCADE, null=True)
    status = models.CharField(max_length=10, default="PENDING")
    amount = models.IntegerField(default=0)
    asset_code = models.CharField(max_length=3, default="BRL")
    description = models.CharField(max_length=40, default="")
    created_at = models.DateTimeField(default=datetime(2020, 1, 1, tzinfo=UTC))

    def __str__(self):
        return str(self.reference)


class Leg(models.Model):
    transfer = models.ForeignKey(Transfer, models.CASCADE, related_name="operations")
    amount = models.IntegerField()

    def __str__(self):
        return str(self.amount)


class Share(models.Model):
    pk = models.CompositePrimaryKey("transfer_id", "number")
    transfer = models.ForeignKey(Transfer, models.CASCADE, related_name="shares")
    number = models.IntegerField()
    amount = models.IntegerField()

    def __str__(self):
        return str(self.amount)
