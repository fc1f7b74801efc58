"""The hub's signals."""

from django.dispatch import Signal

#: Sent with `subscription` when a hub disables one, so that the project can notify its customer.
subscription_disabled = Signal()
