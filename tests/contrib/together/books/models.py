"""A transaction model for each package."""

from enum import Enum
from uuid import uuid4

import pghistory
import pgtrigger
import pydantic
import reversion
from auditlog.registry import auditlog
from django.db import models
from django_pydantic_field import SchemaField
from enumfields import EnumField
from model_utils import FieldTracker
from phonenumber_field.modelfields import PhoneNumberField
from polymorphic.models import PolymorphicModel
from safedelete.models import SOFT_DELETE_CASCADE, SafeDeleteModel
from simple_history.models import HistoricalRecords


class Entry(models.Model):
    id = models.UUIDField(primary_key=True, default=uuid4)
    parent_transaction = models.ForeignKey("self", models.CASCADE, null=True)
    status = models.CharField(max_length=10, default="PENDING")
    amount = models.IntegerField(default=0)
    asset_code = models.CharField(max_length=3, default="BRL")

    class Meta:
        abstract = True


@pghistory.track()
class Triggered(Entry):
    class Meta:
        triggers = [
            pgtrigger.Protect(
                name="final",
                operation=pgtrigger.Update,
                condition=pgtrigger.Q(old__status="APPROVED"),
            )
        ]


@auditlog.register()
class Audited(Entry):
    pass


class Historied(Entry):
    history = HistoricalRecords()


@reversion.register()
class Versioned(Entry):
    tracker = FieldTracker()


class Safe(SafeDeleteModel, Entry):
    _safedelete_policy = SOFT_DELETE_CASCADE


class Poly(PolymorphicModel, Entry):
    pass


class Card(Poly):
    brand = models.CharField(max_length=10, default="visa")


class Stage(Enum):
    OPEN = "open"
    PAID = "APPROVED"
    VOID = "void"


class Asset(Enum):
    REAL = "BRL"


class Enumerated(models.Model):
    status = EnumField(Stage, default=Stage.OPEN)
    asset_code = EnumField(Asset, default=Asset.REAL)


class Address(pydantic.BaseModel):
    city: str
    floor: int


class Contact(models.Model):
    phone = PhoneNumberField()
    address = SchemaField(schema=Address)


def build_owner_field(model):
    return models.ForeignKey(model, models.CASCADE, null=True, related_name="operations")


class Leg(SafeDeleteModel):
    triggered = build_owner_field(Triggered)
    audited = build_owner_field(Audited)
    historied = build_owner_field(Historied)
    versioned = build_owner_field(Versioned)
    safe = build_owner_field(Safe)
    poly = build_owner_field(Poly)
    amount = models.IntegerField()
