"""Runs handlers on events from Kafka, once each."""
