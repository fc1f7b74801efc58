"""Small models with integer keys, as a contrast to the wide ones of the test project."""

from django.db import models


class Payment(models.Model):
    status = models.CharField(max_length=10)
    amount = models.DecimalField(max_digits=12, decimal_places=2)
    asset_code = models.CharField(max_length=3, default="BRL")

    def __str__(self):
        return f"{self.amount} {self.asset_code}"


class PaymentLine(models.Model):
    payment = models.ForeignKey(Payment, models.CASCADE, related_name="operations")
    type = models.CharField(max_length=10)
    amount = models.DecimalField(max_digits=12, decimal_places=2)
    account_alias = models.CharField(max_length=100)

    def __str__(self):
        return f"{self.type} {self.amount}"


class Invoice(models.Model):
    reference = models.CharField(max_length=32)

    def __str__(self):
        return self.reference


class InvoiceLine(models.Model):
    invoice = models.ForeignKey(Invoice, models.CASCADE, related_name="lines")
    description = models.CharField(max_length=32)

    def __str__(self):
        return self.description
