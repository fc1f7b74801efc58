from argparse import ArgumentParser
from typing import Any

from django.core.management.base import CommandError

from midaz_streaming.management.base import StreamingCommand, require_delivery
from midaz_streaming.models import ParkReason
from midaz_streaming.ops.requeue import requeue_and_send


class Command(StreamingCommand):
    help = "Send parked events again under the same ids: the named ones, or all."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("ids", nargs="*", metavar="EVENT_ID")
        parser.add_argument(
            "--reason",
            choices=ParkReason.values,
            help="Only the events that were parked for this reason.",
        )
        parser.add_argument("--tenant", help="Give this tenant to the events that have none.")
        parser.add_argument(
            "--force",
            action="store_true",
            help="Give --tenant even if related events, such as a reversal, have another tenant.",
        )
        self.add_source(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        require_delivery()
        event_ids = {event_id.strip(" ,").lower() for event_id in (*args, *options["ids"])}
        outcome = requeue_and_send(
            self.parse_source_option(options),
            event_ids,
            reason=options["reason"],
            tenant=options["tenant"],
            force=options["force"],
        )
        self.write_line(f"Requeued {len(outcome.event_ids) - len(outcome.parked)}.")
        if outcome.waiting:
            self.write_line(
                f"The broker has not accepted {len(outcome.waiting)} of them yet; see "
                "streaming_status."
            )
        for row in outcome.blocked:
            self.write_line(f"Waiting behind another parked event: {row}")
        for row in outcome.parked:
            self.write_line(f"Still parked: {row} ({row.reason}): {row.last_error}")
        if unknown_ids := sorted(event_ids - outcome.event_ids):
            raise CommandError(f"No parked event has the id {', '.join(map(ascii, unknown_ids))}.")
        if outcome.parked:
            raise CommandError(f"{len(outcome.parked)} still can't be sent.")
