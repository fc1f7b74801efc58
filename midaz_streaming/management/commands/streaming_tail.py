import json
from argparse import ArgumentParser
from contextlib import suppress
from typing import Any

from confluent_kafka import Message

from midaz_streaming.conf import conf, parsers
from midaz_streaming.consumer.records import decode_message
from midaz_streaming.contract import catalog, headers
from midaz_streaming.contract.decode import format_timestamp
from midaz_streaming.contract.event import Event
from midaz_streaming.contract.serialization import InvalidEvent
from midaz_streaming.kafka.reader import read_topics
from midaz_streaming.management.base import StreamingCommand, require_brokers
from midaz_streaming.redaction import escape_unprintable

_MAX_SUMMARY_BYTES = 200
_WHITESPACE_TO_SPACES = str.maketrans("\n\r\t", "   ")


class Command(StreamingCommand):
    help = "Print events from Kafka as they arrive, without affecting any consumer."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "--from-start", action="store_true", help="Begin with the oldest event."
        )
        parser.add_argument(
            "--no-follow", action="store_true", help="Print the events already there, and exit."
        )
        parser.add_argument(
            "--json",
            action="store_true",
            help="Print each event as a line of JSON, with its partition, offset and brokertime.",
        )
        parser.add_argument(
            "--key",
            action="append",
            help="Only events with this key, such as transaction.posted or 'holder.*'. Repeatable.",
        )
        parser.add_argument("--subject", help="Only events about this id, such as a transaction's.")
        parser.add_argument("--tenant", help="Only this tenant's events.")
        parser.add_argument(
            "--source",
            help="Comma-separated producers to read. Default: this one and those it consumes.",
        )

    def handle(self, *args: Any, **options: Any) -> None:
        require_brokers()
        self.stop_on_signals()
        sources = parsers.parse_list(options["source"] or [conf.source, *conf.consumer_apps])
        patterns = [
            catalog.normalize_pattern(key.lower())
            for key in parsers.parse_list(",".join(options["key"] or ["*"]))
        ]
        subject, tenant = ((options[name] or "").strip() for name in ("subject", "tenant"))
        messages = read_topics(
            list(map(headers.get_topic_name, sources)),
            self.stop,
            from_start=options["from_start"] or options["no_follow"],
            follow=not options["no_follow"],
        )
        with suppress(BrokenPipeError):
            for message in messages:
                try:
                    event = decode_message(message)
                except InvalidEvent as error:
                    line = f"Malformed record at {message.partition()}:{message.offset()}: {error}"
                    self.stderr.write(escape_unprintable(line))
                    continue
                if (
                    catalog.matches_patterns(event.key.lower(), patterns)
                    and subject.lower() in ("", event.subject.lower())
                    and tenant in ("", event.tenant_id)
                ):
                    self.write_line(
                        _format_json(event, message) if options["json"] else _format_text(event)
                    )


def _format_json(event: Event, message: Message) -> str:
    """Return the structured CloudEvent, with the record's position as extension attributes."""
    position = {
        "partition": event.partition,
        "offset": event.offset,
        "brokertime": format_timestamp(message.timestamp()[1]),
    }
    for name in position:  # A producer's attribute must not pass for the broker's.
        event.headers.pop(headers.PREFIX + name, None)
    document = event.structured().decode().translate(_WHITESPACE_TO_SPACES)
    line = f"{document.removesuffix('}')}, {json.dumps(position).removeprefix('{')}"
    # JSON escapes keep the line valid, and leave no control character for a terminal.
    return "".join(char if char.isprintable() else json.dumps(char)[1:-1] for char in line)


def _format_text(event: Event) -> str:
    data = {}
    with suppress(InvalidEvent):
        data = event.data if isinstance(event.data, dict) else {}
    if "amount" in data:
        summary = f"{data['amount']} {data.get('assetCode', '')}"
    else:
        summary = event.body[:_MAX_SUMMARY_BYTES].decode(errors="replace")
    identity = f"subject={event.subject} tenant={event.tenant_id} id={event.id}"
    return f"{event.headers[headers.TIME]}  {event.source} {event.key}  {summary}  {identity}"
