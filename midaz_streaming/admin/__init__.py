"""The outbox and the dead letters in Django's admin."""

from midaz_streaming.admin import dead_letters, outbox

__all__ = ["dead_letters", "outbox"]
