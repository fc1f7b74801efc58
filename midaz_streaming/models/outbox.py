"""The outbox, its leases and its last delivery error."""

from django.db import models
lazy from msgspec.json import decode as decode_json

from midaz_streaming.models.base import QueuedModel, UncachedModel, unescape_text
lazy from midaz_streaming.contract.event import Event
lazy from midaz_streaming.contract.ordering import get_resource


def decode_stored_event(headers: str, body: bytes, topic: str, partition_key: str) -> Event:
    """Return the event that these columns of an outbox row store."""
    return Event(decode_json(headers), body, topic, unescape_text(partition_key))


class ParkReason(models.TextChoices):
    """Why an event is parked."""

    TENANT = "tenant", "Empty or illegal tenant"
    HOOK = "hook", "Payload hook failed"
    TOO_LARGE = "too_large", "Payload over 1 MiB"
    PAYLOAD = "payload", "A stored value doesn't fit the payload"
    UNREADABLE = "unreadable", "The changed row could not be read"
    REFUSED = "refused", "Refused by the broker"


class OutboxEvent(QueuedModel):
    """A committed event that the broker has not acknowledged yet."""

    due = None
    # Encodes the row's status. Only `outbox.repository` interprets it.
    available_at = models.BigIntegerField(null=True, db_column="due")
    topic = models.CharField(max_length=249)
    partition_key = models.TextField()
    headers = models.TextField()
    # From `hash_ordering_key`. Rows with the same hash and resource are sent in id order.
    ordering_key = models.BigIntegerField(db_column="family")
    # Always written as false and never read. The column is NOT NULL in storage format 2.
    is_first_in_group = models.BooleanField(db_column="opens")
    reason = models.CharField(max_length=16, choices=ParkReason, db_default="")
    # The tenant schema of the write, if the project has a schema for each tenant.
    schema_name = models.CharField(max_length=63, db_default="")
    # The tracked row of a draft, or of an event that was parked before its payload was final.
    # The payload hook has not run on such a body.
    model_label = models.CharField(max_length=255, db_default="")
    row_key = models.CharField(max_length=1024, db_default="")
    # For the event log. The writer computes it, because the sender may have another mapping.
    digest = models.BinaryField(null=True)

    class Meta:
        verbose_name = "outbox event"
        default_permissions = ("view",)
        permissions = (
            ("requeue_outboxevent", "Can requeue parked events"),
            ("discard_outboxevent", "Can discard parked events"),
        )
        indexes = (
            models.Index(fields=["topic", "available_at", "id"], name="midaz_outbox_sweep"),
            models.Index(fields=["ordering_key", "id"], name="midaz_outbox_family"),
        )

    @property
    def resource(self) -> str:
        """The resource of the event, which is part of its ordering key."""
        return get_resource(self.event_key)

    @property
    def envelope(self) -> Event:
        """The event without its body, which may be deferred."""
        return decode_stored_event(self.headers, b"", self.topic, self.partition_key)


class Lease(UncachedModel):
    """Names the process that polls a source's outbox, or that runs a unit of work with drafts."""

    name = models.CharField(max_length=255, primary_key=True)
    holder = models.CharField(max_length=255)
    expires = models.BigIntegerField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.name


class DeliveryError(UncachedModel):
    """The last error of the processes that send to a topic."""

    topic = models.CharField(max_length=249, primary_key=True)
    message = models.TextField()
    failed_at = models.BigIntegerField()  # In milliseconds since 1970.

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.topic
