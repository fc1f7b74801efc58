from uuid import UUID, uuid4

from django.db import models

ORGANIZATION = UUID("01a10c5e-7b20-7000-8000-000000000002")
LEDGER = UUID("01a10c5e-7b20-7000-8000-000000000003")
FEE_PACKAGE = UUID("01a10c5e-7b20-7000-8000-000000000004")


def build_money_field(**options):
    return models.DecimalField(max_digits=30, decimal_places=8, **options)


class Record(models.Model):
    id = models.UUIDField(primary_key=True, default=uuid4, editable=False)
    organization_id = models.UUIDField(default=ORGANIZATION)
    ledger_id = models.UUIDField(default=LEDGER)
    asset_code = models.CharField(max_length=10, default="BRL")
    created_at = models.DateTimeField(auto_now_add=True)
    updated_at = models.DateTimeField(auto_now=True)

    class Meta:
        abstract = True


class Holder(models.Model):
    """A customer. Midaz's holder events contain no personal data."""

    id = models.UUIDField(primary_key=True, default=uuid4, editable=False)
    organization_id = models.UUIDField(default=ORGANIZATION)
    type = models.CharField(max_length=20, default="NATURAL_PERSON")
    name = models.CharField(max_length=100)
    crm_id = models.CharField(max_length=50, blank=True)
    archived = models.BooleanField(default=False)
    created_at = models.DateTimeField(auto_now_add=True)
    updated_at = models.DateTimeField(auto_now=True)

    def __str__(self):
        return self.name


class Account(Record):
    holder = models.ForeignKey(Holder, models.CASCADE, null=True, blank=True)
    name = models.CharField(max_length=100)
    alias = models.CharField(max_length=100, blank=True)
    type = models.CharField(max_length=20, default="deposit")
    status = models.CharField(max_length=20, default="ACTIVE")
    blocked = models.BooleanField(default=False)

    def __str__(self):
        return self.name


class Balance(Record):
    account_id = models.UUIDField(default=uuid4)
    alias = models.CharField(max_length=100)
    available = build_money_field(default=0)
    on_hold = build_money_field(default=0)
    version = models.IntegerField(default=0)
    allow_sending = models.BooleanField(default=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["alias", "asset_code"], name="one_balance")]

    def __str__(self):
        return f"{self.alias} {self.asset_code}"


class Transaction(Record):
    class Status(models.TextChoices):
        PENDING = "PENDING"
        APPROVED = "APPROVED"
        CANCELED = "CANCELED"
        NOTED = "NOTED"

    parent_transaction = models.ForeignKey(
        "self", models.PROTECT, null=True, blank=True, related_name="reversals"
    )
    status = models.CharField(max_length=10, choices=Status, default=Status.PENDING)
    status_description = models.CharField(max_length=100, blank=True)
    amount = build_money_field()
    description = models.CharField(max_length=256, blank=True)
    chart_of_accounts_group_name = models.CharField(max_length=256, blank=True)
    source = models.JSONField(default=list, blank=True)
    destination = models.JSONField(default=list, blank=True)
    route = models.CharField(max_length=250, blank=True)
    metadata = models.JSONField(default=dict, blank=True)

    def __str__(self):
        return f"{self.amount} {self.asset_code} {self.status}"


class Operation(Record):
    class Type(models.TextChoices):
        DEBIT = "DEBIT"
        CREDIT = "CREDIT"
        ON_HOLD = "ON_HOLD"
        RELEASE = "RELEASE"

    transaction = models.ForeignKey(Transaction, models.CASCADE, related_name="operations")
    type = models.CharField(max_length=10, choices=Type)
    direction = models.CharField(max_length=6, blank=True)
    amount = build_money_field()
    description = models.CharField(max_length=256, blank=True)
    account_id = models.UUIDField(null=True, blank=True)
    account_alias = models.CharField(max_length=100)
    balance_id = models.UUIDField(null=True, blank=True)
    balance_key = models.CharField(max_length=100, default="default")
    balance_available = build_money_field(null=True, blank=True)
    balance_on_hold = build_money_field(null=True, blank=True)
    balance_version = models.IntegerField(null=True, blank=True)
    balance_after_available = build_money_field(null=True, blank=True)
    balance_after_on_hold = build_money_field(null=True, blank=True)
    balance_after_version = models.IntegerField(null=True, blank=True)
    metadata = models.JSONField(null=True, blank=True)

    def __str__(self):
        return f"{self.type} {self.amount} {self.account_alias}"


class Fee(Record):
    transaction = models.ForeignKey(Transaction, models.CASCADE, related_name="fees")
    fee_package_id = models.UUIDField(default=FEE_PACKAGE)
    amount = build_money_field()

    def __str__(self):
        return f"{self.amount} {self.asset_code}"


class Position(models.Model):
    """An account's total, as a consumer computes it from events alone."""

    alias = models.CharField(max_length=100)
    asset_code = models.CharField(max_length=10)
    total = build_money_field(default=0)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["alias", "asset_code"], name="one_position")]

    def __str__(self):
        return f"{self.alias} {self.total} {self.asset_code}"
