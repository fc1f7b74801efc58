"""From an outbox row to the backend, and into the event log."""
