"""Signals about delivery. Receivers may run on the relay's thread, so keep them quick."""

from django.dispatch import Signal

event_delivered = Signal()  # Arguments: event.
event_parked = Signal()  # Arguments: event, reason.
