"""Takes transactions through the lifecycle, and shows what a consumer reads after each step."""

import os
from contextlib import ExitStack
from decimal import Decimal
from tempfile import TemporaryDirectory
from uuid import uuid4

import django
from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition
from django.core.management import call_command
from django.db import connections, transaction
from django.test import override_settings

import midaz_streaming

# Lazy, because these can be imported only after `django.setup()`.
lazy from midaz_streaming.consumer.registry import registry
lazy from midaz_streaming.contract.decode import decode_record
lazy from midaz_streaming.kafka.options import build_client_options
lazy from midaz_streaming.testing import deliver, embedded_broker
lazy from testproject.ledger import services
lazy from testproject.ledger.models import Account, Holder, Position, Transaction


def main():
    with ExitStack() as stack:
        directory = stack.enter_context(TemporaryDirectory())
        os.environ.update(
            DJANGO_SETTINGS_MODULE="testproject.settings",
            DATABASE_URL=f"sqlite:///{directory}/demo.sqlite3",
            STREAMING_ENABLED="false",
            STREAMING_CLOUDEVENTS_SOURCE="ledger",
        )
        django.setup()
        call_command("migrate", verbosity=0)
        stack.callback(connections.close_all)

        configured_brokers = os.environ.get("STREAMING_BROKERS", "").strip()
        brokers = configured_brokers or stack.enter_context(embedded_broker())
        stack.enter_context(
            override_settings(
                STREAMING_ENABLED=True,
                STREAMING_BROKERS=brokers,
                STREAMING_TOPIC_AUTO_PROVISION=bool(configured_brokers),
            )
        )
        cluster = "Kafka" if configured_brokers else "an embedded mock cluster"
        print(f"SQLite, and {cluster} at {brokers}\n")
        reader = TopicReader()
        stack.callback(reader.consumer.close)
        consume_events(publish_lifecycle(reader))


class TopicReader:
    """Reads the topic to its end, and skips the records of earlier runs."""

    topic = "lerian.streaming.ledger"

    def __init__(self):
        options = {
            "group.id": f"demo-{uuid4()}",
            "enable.auto.commit": False,
            "fetch.wait.max.ms": 10,
        }
        self.consumer = Consumer(build_client_options(options))
        self.next_offsets = self._fetch_end_offsets()

    def _fetch_end_offsets(self):
        partitions = self.consumer.list_topics(self.topic, timeout=10).topics[self.topic].partitions
        end_offsets = {}
        for index in partitions:
            partition = TopicPartition(self.topic, index)
            _, end_offsets[index] = self.consumer.get_watermark_offsets(partition, timeout=10)
        return end_offsets

    def read_new_messages(self):
        if not midaz_streaming.flush(15):
            raise SystemExit(
                "The broker took no events. Try: testproject/manage.py streaming_status"
            )
        end_offsets, messages = self._fetch_end_offsets(), []
        for partition, end in end_offsets.items():
            if count := end - self.next_offsets.get(partition, 0):
                start = self.next_offsets.get(partition, OFFSET_BEGINNING)
                self.consumer.assign([TopicPartition(self.topic, partition, start)])
                messages += self.consumer.consume(count, timeout=10)
        self.next_offsets = end_offsets
        return messages


def publish_lifecycle(reader):
    events = []

    def show_events(action, result=None):
        new_events = [
            decode_record(message.headers(), message.value(), message.topic(), message.key())
            for message in reader.read_new_messages()
        ]
        events.extend(new_events)
        lines = [
            f"{event.key:<23} {event.data['amount']:>6}  {len(event.data['operations'])} operations"
            if event.key.startswith("transaction.")
            else event.key
            for event in new_events
        ]
        for line in lines or ["no event"]:
            print(f"  {action:<38} {line}")
            action = ""
        return result

    print(f"  {'ACTION':<38} READ FROM {reader.topic}")
    holder = show_events("Sign up a customer", Holder.objects.create(name="Ana"))
    show_events(
        "Open an account", Account.objects.create(name="Ana", alias="@payer", holder=holder)
    )
    posted = show_events("Post 150.50", services.post("@payer", "@payee", Decimal("150.50")))
    show_events("Revert it", services.revert(posted.pk))
    held = show_events("Hold 80", services.hold("@payer", "@payee", Decimal(80)))
    held = show_events("Commit it", services.commit(held.pk))
    held.description = "Rent"
    show_events("Edit its description", held.save())
    held = show_events("Hold 30", services.hold("@payer", "@payee", Decimal(30)))
    show_events("Cancel it", services.cancel(held.pk))
    show_events("Store one as NOTED", Transaction.objects.create(status="NOTED", amount=5))
    show_events("Store one as CANCELED", Transaction.objects.create(status="CANCELED", amount=5))
    with transaction.atomic():
        services.post("@payer", "@payee", Decimal(999))
        transaction.set_rollback(True)
    show_events("Post 999, and roll back")
    show_events(
        "Post 20, with a fee of 0.25",
        services.post("@payer", "@payee", Decimal(20), fee=Decimal("0.25")),
    )
    show_events("Block the account", Account.objects.update(blocked=True))
    show_events("Rename the customer", Holder.objects.update(name="Ana Lima"))
    show_events("Archive the customer", Holder.objects.update(archived=True))
    return events


def consume_events(events):
    print(f"\n  {'DELIVERED TO update_positions':<38} RESULT")
    handled_events = [event for event in events if registry.find_handlers(event)]
    for label, event in [
        *((event.key, event) for event in handled_events),
        (f"{handled_events[0].key} again", handled_events[0]),
    ]:
        result = "handled" if deliver(event) else "ignored as a duplicate"
        total = Position.objects.get(alias="@payee").total
        print(f"  {label:<38} {result:<23} @payee has {total:.2f}")


if __name__ == "__main__":
    main()
