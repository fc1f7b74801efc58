"""The contenders that publish, behind one interface."""

import json
from functools import cache
from uuid import uuid4

from confluent_kafka import Producer
from django.conf import settings
from django.core.management import call_command
from django.db import connection, transaction
from django.db.models.signals import post_save
lazy import reliable_outbox
lazy from cloudevents.core.bindings.kafka import to_binary_event
lazy from cloudevents.core.v1.event import CloudEvent
lazy from jaiminho.send import save_to_outbox

from benchmarks.workloads.payloads import build_transaction_payload
from testproject.ledger.models import Transaction
lazy from midaz_streaming import flush, publish


@cache
def get_producer(linger_ms):
    return Producer(settings.PRODUCER_OPTIONS | {"linger.ms": linger_ms})


class NullPublisher:
    """The write alone: the app is not installed, or is disabled."""

    def publish_transaction(self, row, operations, build_payload=build_transaction_payload):
        """Called last in the `atomic` block of a write that approves `row`."""

    def publish_event(self, subject, data):
        pass

    def deliver_events(self):
        """Return when the broker has every event."""


class OurPublisher(NullPublisher):
    def publish_event(self, subject, data):
        publish("fee_charge.applied", data, subject=subject)

    def deliver_events(self):
        assert flush(600)


class PeerPublisher(NullPublisher):
    """Builds the payload from the stored rows, or from the instances if it is "from memory"."""

    def publish_transaction(self, row, operations, build_payload=build_transaction_payload):
        if not settings.CONTENDER.endswith("from memory"):
            row = type(row).objects.get(pk=row.pk)
            operations = row.operations.all()
        original_id = getattr(row, "parent_transaction_id", None) or row.pk
        self.publish_event(str(original_id), build_payload(row, operations))


class ReliableOutboxPublisher(PeerPublisher):
    def publish_event(self, subject, data):
        reliable_outbox.publish("transaction.posted", data, key=subject)

    def deliver_events(self):
        call_command("outbox_worker", "--burst", verbosity=0)


def send_and_wait(subject, data):
    get_producer(0).produce(settings.TOPIC, json.dumps(data), subject)
    assert not get_producer(0).flush(30)


class JaiminhoPublisher(PeerPublisher):
    def __init__(self):
        self.publish_event = save_to_outbox(send_and_wait)

    def deliver_events(self):
        call_command("events_relay")


class DebeziumPublisher(PeerPublisher):
    """Inserts a row into the table that Debezium's outbox router reads."""

    def publish_event(self, subject, data):
        with connection.cursor() as cursor:
            cursor.execute(
                "INSERT INTO outbox (ce_id, aggregatetype, aggregateid, payload) "
                "VALUES (%s, %s, %s, %s)",
                [str(uuid4()), settings.TOPIC, subject, json.dumps(data)],
            )


class OnCommitPublisher(NullPublisher):
    """The code that a team would write by hand, which loses events in a crash."""

    def __init__(self):
        post_save.connect(self.handle_save, Transaction)

    def handle_save(self, instance, **_):
        if instance.status == "APPROVED":
            transaction.on_commit(lambda: self.send_transaction(instance))

    def send_transaction(self, row):
        attributes = {
            "source": "ledger",
            "type": "studio.lerian.ledger.transaction.posted",
            "subject": str(row.pk),
            "datacontenttype": "application/json",
            "schemaversion": "1.0.0",
            "resourcetype": "transaction",
            "eventtype": "posted",
            "tenantid": "default",
        }
        payload = build_transaction_payload(row, row.operations.all())
        message = to_binary_event(CloudEvent(attributes, payload))
        produce_record(message.value, message.headers)

    def deliver_events(self):
        assert not get_producer(5).flush(30)


class BarePublisher(NullPublisher):
    """Produces prebuilt bytes as soon as the commit returns."""

    def publish_transaction(self, row, operations, build_payload=build_transaction_payload):
        body = json.dumps(build_payload(row, operations))
        transaction.on_commit(lambda: produce_record(body, {"ce-subject": str(row.pk)}))

    def deliver_events(self):
        assert not get_producer(5).flush(30)


def produce_record(value, headers):
    get_producer(5).produce(settings.TOPIC, value, "default", headers=headers)
    get_producer(5).poll(0)


PUBLISHER_CLASSES = {
    "ours": OurPublisher,
    "relations": OurPublisher,
    "reliable-outbox": ReliableOutboxPublisher,
    "jaiminho": JaiminhoPublisher,
    "Debezium": DebeziumPublisher,
    "on_commit": OnCommitPublisher,
    "bare": BarePublisher,
}
publisher = PUBLISHER_CLASSES.get(settings.CONTENDER.split()[0], NullPublisher)()
