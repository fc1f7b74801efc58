"""An entity whose payload has a list, so that its autocommit writes are drafts."""

from django.db import models


class Invoice(models.Model):
    id = models.UUIDField(primary_key=True)
    name = models.CharField(max_length=50)

    def __str__(self):
        return self.name


class InvoiceLine(models.Model):
    invoice = models.ForeignKey(Invoice, models.CASCADE, related_name="lines")

    def __str__(self):
        return str(self.pk)
