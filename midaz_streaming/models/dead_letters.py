"""The database's copy of the dead-letter topic."""

from django.db import models

from midaz_streaming.models.base import UncachedModel


class Resolution(models.TextChoices):
    """What an operator has done with a dead letter."""

    UNRESOLVED = "unresolved", "Unresolved"
    HANDLED = "handled", "Handled"
    DISCARDED = "discarded", "Discarded"


class DeadLetterEvent(UncachedModel):
    """One record of the dead-letter topic, and its resolution."""

    id = models.BigAutoField(primary_key=True)
    # A hash of the group and the original record, which every copy of the letter shares.
    fingerprint = models.UUIDField(unique=True)
    # The position of the first copy on the dead-letter topic.
    partition = models.IntegerField()
    offset = models.BigIntegerField()
    # Whether it was read from the topic, because its consumer did not store it.
    is_imported = models.BooleanField()

    group = models.TextField()
    cause = models.TextField()
    # In milliseconds since 1970.
    first_failed_at = models.BigIntegerField()
    # The `x-lerian-dlq-` headers, without that prefix.
    details = models.JSONField()

    event_id = models.TextField()
    event_key = models.TextField()
    subject = models.TextField()
    tenant_id = models.TextField("tenant")
    # The event's columns in `InboxMark`. NULL if the record is not a valid event.
    inbox_id = models.UUIDField(null=True)
    entity = models.BigIntegerField(null=True)
    sequence = models.BigIntegerField(null=True)
    # The key, value, headers and timestamp, as MessagePack. Empty after a purge.
    record = models.BinaryField()

    resolution = models.CharField(max_length=16, choices=Resolution, default=Resolution.UNRESOLVED)
    resolved_by = models.TextField(default="")
    resolved_at = models.BigIntegerField(null=True)
    is_purged = models.BooleanField(default=False)

    class Meta:
        verbose_name = "dead letter"
        default_permissions = ("view",)
        permissions = (
            ("replay_deadletterevent", "Can replay dead letters"),
            ("discard_deadletterevent", "Can discard dead letters"),
            ("purge_deadletterevent", "Can purge the payloads of dead letters"),
        )

    def __str__(self) -> str:
        return f"{self.position} {self.event_key} {self.event_id}".strip()

    @property
    def position(self) -> str:
        """The letter's name in `streaming_dlq`, as PARTITION:OFFSET."""
        return f"{self.partition}:{self.offset}"
