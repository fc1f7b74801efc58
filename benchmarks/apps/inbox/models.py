from django.db import models


class InboxRecord(models.Model):
    """The inbox table that a user of the other consumers would write."""

    group = models.CharField(max_length=100)
    source = models.CharField(max_length=223)
    event_id = models.CharField(max_length=256)
    created = models.DateTimeField(auto_now_add=True, db_index=True)

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["group", "source", "event_id"], name="unique_event")
        ]

    def __str__(self):
        return self.event_id


class Entry(models.Model):
    """The row that every contender's handler writes."""

    reference = models.CharField(max_length=36)
    amount = models.CharField(max_length=40)

    def __str__(self):
        return self.reference
