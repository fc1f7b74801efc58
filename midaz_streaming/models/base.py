"""Abstract base classes of this package's models."""

import json
from typing import Any, ClassVar, Self

from django.db import models

from midaz_streaming.orm.querysets import bypass_cache

# No tenant or subject contains a control character, so this one marks a value as JSON-encoded.
_ESCAPE_PREFIX = "\x01"


def escape_text(text: str) -> str:
    """Return `text` in printable ASCII, which a database of any encoding can store."""
    return text if text.isascii() and text.isprintable() else _ESCAPE_PREFIX + json.dumps(text)


def unescape_text(stored: str) -> str:
    """Return the text that `escape_text` was given. Unescaped text is returned unchanged."""
    return json.loads(stored[1:]) if stored[:1] == _ESCAPE_PREFIX else stored


class EscapedTextField(models.TextField):
    """A text column whose values may have passed through `escape_text`."""

    def from_db_value(self, value: str | None, *_: Any) -> str | None:
        return value and unescape_text(value)


class PartialIndex(models.Index):
    """An index whose `condition` only saves space, so MySQL may ignore it without a warning."""

    def check(self, model: type[models.Model], connection: Any) -> list[Any]:
        messages = super().check(model, connection)
        return [message for message in messages if message.id != "models.W037"]


class UncachedManager[M: models.Model](models.Manager[M]):
    """A manager whose querysets bypass query caches."""

    def get_queryset(self) -> models.QuerySet[M]:
        return bypass_cache(super().get_queryset())


class UncachedModel(models.Model):
    """The base of this package's models, which no query cache may serve."""

    objects: ClassVar[UncachedManager[Self]] = UncachedManager()

    class Meta:
        abstract = True
        # For relations, deferred fields and cascades. A child with a Meta of its own gets this
        # manager too, and needs no migration for it.
        base_manager_name = "objects"


class QueuedModel(UncachedModel):
    """A row that workers claim and retry. Times are in milliseconds since 1970."""

    id = models.BigAutoField(primary_key=True)
    created = models.BigIntegerField()
    # When the row is next available, by the database's clock. NULL removes it from the queue.
    due = models.BigIntegerField(null=True)
    attempts = models.IntegerField(db_default=0)
    last_error = models.TextField(db_default="")
    event_id = models.CharField(max_length=256)
    event_key = models.TextField()
    body = models.BinaryField()

    class Meta:
        abstract = True

    def __str__(self) -> str:
        return f"{self.event_key} {self.event_id}"
