"""The consumer's inbox."""

from django.db import models

from midaz_streaming.models.base import UncachedModel


class InboxMark(UncachedModel):
    """Records that a consumer group has handled an event."""

    # A hash of (group, source, id): exact under any collation, and small enough for any index.
    id = models.UUIDField(primary_key=True)
    # In milliseconds since 1970. For a replayed dead letter, the time of its first failure.
    created = models.BigIntegerField(db_index=True)
    # Only for `created`, `updated` and `deleted` events: a hash of the entity, and `ce-sequence`.
    entity = models.BigIntegerField(null=True)
    sequence = models.BigIntegerField(null=True)
    # Only for such an event without `ce-sequence`: the position of its record.
    record_partition = models.IntegerField(null=True)
    record_offset = models.BigIntegerField(null=True)

    class Meta:
        default_permissions = ()
        indexes = [models.Index(fields=["entity", "sequence"], name="midaz_inbox_entity")]

    def __str__(self) -> str:
        return str(self.id)


class InboxSnapshot(UncachedModel):
    """The snapshot from which a consumer group started to read one producer."""

    # A hash of (group, source).
    id = models.UUIDField(primary_key=True)
    group = models.TextField()
    source = models.TextField()
    snapshot_id = models.TextField()
    # In milliseconds since 1970.
    created = models.BigIntegerField()
    # How many of the file's first events are finished.
    loaded_count = models.BigIntegerField(default=0)
    is_complete = models.BooleanField(default=False)
    # No event with a higher sequence is a part of a state in the snapshot.
    max_sequence = models.BigIntegerField(default=0)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.source} {self.snapshot_id}"
