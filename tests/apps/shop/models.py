"""Models that were not designed for Midaz, and subclasses of the ledger's transaction."""

from uuid import uuid4

from django.db import models
from django.utils import timezone

from testproject.ledger.models import Transaction


class Currency(models.Model):
    code = models.CharField(max_length=3)

    def __str__(self):
        return self.code


class Payment(models.Model):
    class Phase(models.IntegerChoices):
        OPEN = 1
        PAID = 2
        SETTLED = 3
        VOID = 9

    reference = models.CharField(max_length=40, unique=True, default=uuid4)
    phase = models.IntegerField(choices=Phase, default=Phase.OPEN)
    state = models.CharField(max_length=20, default="open")
    cents = models.BigIntegerField(default=0)
    typed_amount = models.CharField(max_length=20, default="0")
    currency = models.ForeignKey(Currency, models.CASCADE, null=True)
    refund_of = models.ForeignKey("self", models.CASCADE, null=True, related_name="refunds")
    merchant = models.CharField(max_length=300, default="acme")
    source = models.CharField(max_length=20, default="web")
    made = models.DateTimeField(default=timezone.now)

    def __str__(self):
        return str(self.reference)


class Line(models.Model):
    payment = models.ForeignKey(Payment, models.CASCADE, related_name="lines")
    kind = models.CharField(max_length=10, default="debit")
    value = models.DecimalField(max_digits=12, decimal_places=2)

    def __str__(self):
        return self.kind


class CardPayment(Payment):
    brand = models.CharField(max_length=10, default="visa")


class Proxy(Transaction):
    class Meta:
        proxy = True


class Child(Transaction):
    note = models.CharField(max_length=20, default="")


class Effect(models.Model):
    """A side effect of a test's handler."""

    name = models.CharField(max_length=100)
    currency = models.ForeignKey(Currency, models.CASCADE, null=True)

    def __str__(self):
        return self.name


class Tag(models.Model):
    name = models.CharField(max_length=20)

    def __str__(self):
        return self.name


class Customer(models.Model):
    email = models.CharField(max_length=50, blank=True)
    kind = models.CharField(max_length=20, default="LEGAL_PERSON")
    archived = models.BooleanField(default=False)

    def __str__(self):
        return self.email


class Company(Customer):
    register = models.CharField(max_length=20, default="")


def get_no_clerk():
    return None


class Invoice(models.Model):
    customer = models.ForeignKey(Customer, models.CASCADE, null=True)
    clerk = models.ForeignKey(Customer, models.SET(get_no_clerk), null=True, related_name="+")
    total = models.DecimalField(max_digits=12, decimal_places=2, default=0)
    state = models.CharField(max_length=20, default="open")
    note = models.CharField(max_length=20, default="")
    details = models.JSONField(default=dict)
    tags = models.ManyToManyField(Tag)
    created_at = models.DateTimeField(default=timezone.now)
    updated_at = models.DateTimeField(auto_now=True)
    deleted_at = models.DateTimeField(null=True)

    def __str__(self):
        return self.state


class NotRemovedManager(models.Manager):
    def get_queryset(self):
        return super().get_queryset().filter(removed=False)


class Item(models.Model):
    invoice = models.ForeignKey(Invoice, models.CASCADE, related_name="items")
    role = models.CharField(max_length=20, default="payer")
    amount = models.DecimalField(max_digits=12, decimal_places=2, default=0)
    removed = models.BooleanField(default=False)

    objects = NotRemovedManager()

    def __str__(self):
        return self.role
