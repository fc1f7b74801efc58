"""Subscriptions, deliveries and API keys in Django's admin."""

from midaz_streaming.hub.admin import api_keys, deliveries, subscriptions

__all__ = ["api_keys", "deliveries", "subscriptions"]
