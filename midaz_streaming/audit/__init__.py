"""Compares the tracked tables, the event log and the topic: audit, repair, backfill, snapshot."""
