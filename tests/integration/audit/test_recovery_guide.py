"""Runs the commands of docs/recovery.md."""

import shlex
from contextlib import suppress

import pytest
from django.core.management import CommandError

from midaz_streaming import flush
from midaz_streaming.models import EventLogEntry
from testproject.ledger.models import Transaction
from tests.integration.audit.support import recreate_topic, summarize_topic, write_by_sql
from tests.manual import read_code
from tests.support import run_command, summarize_event

pytestmark = pytest.mark.slow


def run_block(block):
    """Run each line. All but the last may exit 1 because they have found a difference."""
    *commands, last_command = (shlex.split(line, comments=True)[2:] for line in block.splitlines())
    for command in commands:
        with suppress(CommandError):
            run_command(*command)
    assert "No difference was found." in run_command(*last_command)


def test_guide_recovers_lost_topic_and_restored_database(topic, kafka):
    lost_topic_block, restore_block = read_code("recovery.md", "sh")
    [original] = topic.read()
    recreate_topic(kafka, topic)
    run_block(lost_topic_block)
    assert [record.id for record in topic.read()] == [original.id]

    Transaction.objects.update(status="CANCELED")
    assert flush()
    EventLogEntry.objects.exclude(pk=original.id).delete()
    write_by_sql(topic.first, status="APPROVED")
    run_block(restore_block)
    assert summarize_topic(topic)[-1] == summarize_event("committed", topic.first)
