"""The event log: what was published, and what has no event on purpose. It holds no payload."""

from django.db import models

from midaz_streaming.models.base import EscapedTextField, PartialIndex, UncachedModel


class EntryKind(models.IntegerChoices):
    """Why the event log has an entry."""

    DELIVERED = 1, "Delivered"
    IMPORTED = 2, "Found on the topic"
    DISCARDED = 3, "Discarded"
    SUPPRESSED = 4, "Suppressed"
    CANCELED = 5, "Created as canceled"


class EventLogEntry(UncachedModel):
    """One event that was published, discarded or suppressed. `outbox.event_log` writes it."""

    # Fixed-width columns come first, widest first, so that PostgreSQL adds no alignment padding.
    event_id = models.UUIDField(primary_key=True)
    # From `hash_row_id`, of `row_id` or else of `subject`.
    row_hash = models.BigIntegerField()
    # From `compute_entry_key`. Unlike the outbox's hash, it covers the source and the resource.
    ordering_key = models.BigIntegerField()
    # The value of `ce-sequence`, or 0 if the event had none.
    sequence = models.BigIntegerField()
    # The value of `ce-time`, in microseconds since 1970.
    event_time = models.BigIntegerField()
    # In milliseconds since 1970: the database's time, or the timestamp of an imported record.
    logged_at = models.BigIntegerField()
    # Equals `logged_at` until pruning has processed the entry. NULL if there is nothing to prune.
    retention_start = models.BigIntegerField(null=True)
    # The position on the topic, if the backend reports one.
    offset = models.BigIntegerField(null=True)
    partition = models.IntegerField(null=True)
    kind = models.SmallIntegerField(choices=EntryKind)
    source = models.TextField()
    event_key = EscapedTextField()
    schema_version = EscapedTextField()
    subject = EscapedTextField()
    # The value of `ce-rowid`, if the event has one.
    row_id = EscapedTextField()
    tenant = EscapedTextField()
    schema_name = models.TextField()
    # From `compute_digest`. Empty if no mapping publishes the event, or it had no final payload.
    digest = models.BinaryField()
    # Who discarded the event, and the `ParkReason` that it had.
    actor = EscapedTextField(db_default="")
    reason = models.CharField(max_length=16, db_default="")

    class Meta:
        verbose_name_plural = "event log entries"
        default_permissions = ()
        indexes = (
            models.Index(fields=["row_hash", "sequence"], name="midaz_log_row"),
            models.Index(fields=["ordering_key", "sequence"], name="midaz_log_ordering"),
            # For pruning and the list of discards. Most entries are in neither.
            PartialIndex(
                fields=["kind", "retention_start"],
                condition=models.Q(retention_start__isnull=False)
                | models.Q(kind=EntryKind.DISCARDED.value),
                name="midaz_log_retention",
            ),
        )

    def __str__(self) -> str:
        return f"{self.event_key} {self.event_id}"


class EventLogCheckpoint(UncachedModel):
    """How far the audit has imported a topic into the event log.

    A row with an empty `topic` means that the outbox was used before the event log existed.
    """

    topic = models.CharField(max_length=249, primary_key=True)
    state = models.TextField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.topic
