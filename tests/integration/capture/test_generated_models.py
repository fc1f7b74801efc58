"""On random models, a program sees the same with the app on and off, and its events replay.

`SCHEMAS` and `PROGRAMS` set the length of the run.
"""

import os
from random import Random

import pytest
from django.db import connection
from django.test import override_settings

from midaz_streaming.capture import changes, classifier, commit, deletes, recorder, related
from midaz_streaming.db import keys
from midaz_streaming.models import OutboxEvent
from midaz_streaming.orm import selection, updates
from tests.integration.capture.schemas import Program, Schema
from tests.writes import execute_sql

SCHEMA_COUNT = int(os.environ.get("SCHEMAS", 0))
PROGRAM_COUNT = int(os.environ.get("PROGRAMS", 5))
STEP_COUNT = 14
# By default, the vendors share the first seeds.
SEEDS = {
    "postgresql": range(6),
    "sqlite": range(6, 12),
    "mariadb": range(12, 15),
    "mysql": [15, 16],
}
CASES = [
    (vendor, seed)
    for vendor, seeds in SEEDS.items()
    for seed in (range(SCHEMA_COUNT) if SCHEMA_COUNT else seeds)
]


@pytest.fixture
def small_batches(monkeypatch):
    """Make writes of three rows cross every threshold."""
    for module in (changes, classifier, commit, deletes, recorder, related, selection, updates):
        monkeypatch.setattr(module, "BATCH_SIZE", 2)
    monkeypatch.setattr(recorder, "MAX_DIRECT_READ_ROWS", 3)
    monkeypatch.setattr(keys, "MAX_INLINE_KEYS", 2)


def run_program(factory, schema, seed):
    with connection.constraint_checks_disabled():
        for table in factory.list_tables():
            if connection.vendor == "postgresql":
                execute_sql("SET session_replication_role = replica")  # It skips foreign keys.
            execute_sql(f"DELETE FROM {table}")
    if connection.vendor == "postgresql":
        execute_sql("RESET session_replication_role")
    return Program(schema, Random(seed)).run(STEP_COUNT)


def replay_events(events):
    """Apply the events as a consumer would, and fail on one that contradicts the earlier ones."""
    payloads = {}
    for event in events:
        resource, name = event.key.split(".")
        row = resource, event.subject
        assert (row in payloads) == (name != "created"), (event.key, event.subject)
        if name == "deleted":
            del payloads[row]
        else:
            payloads[row] = event.data
    return payloads


@pytest.mark.slow
@pytest.mark.parametrize(("database", "seed"), CASES, indirect=["database"])
def test_program_on_generated_models_is_unchanged_and_its_events_replay_to_the_tables(
    sent, track, model_factory, small_batches, seed
):
    schema = Schema(model_factory, seed, Random(seed))
    schema.track_models(track)
    program_seeds = [f"{seed}.{index}" for index in range(PROGRAM_COUNT)]
    with override_settings(STREAMING_ENABLED=False):
        expected_traces = [run_program(model_factory, schema, seed) for seed in program_seeds]

    for program_seed, expected_trace in zip(program_seeds, expected_traces, strict=True):
        sent.clear()
        trace = run_program(model_factory, schema, program_seed)
        context = (program_seed, schema, trace)
        assert trace == expected_trace, context
        events = sent.events
        assert list(OutboxEvent.objects.values_list("event_key", "last_error")) == [], context
        assert replay_events(events) == schema.read_expected_payloads(), context
