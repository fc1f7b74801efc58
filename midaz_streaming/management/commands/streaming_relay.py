from argparse import ArgumentParser
from functools import partial
from time import monotonic
from typing import Any

from django.core.management.base import CommandError

from midaz_streaming.conf import conf
from midaz_streaming.management.base import StreamingCommand, require_delivery
from midaz_streaming.ops import backlog, drain
from midaz_streaming.outbox import process


class Command(StreamingCommand):
    help = (
        "Send the events that other processes left in the outbox, until stopped. If you start "
        "several, one works and the others wait to take over."
    )

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "--once", action="store_true", help="Exit when all that can be sent has been sent."
        )
        parser.add_argument(
            "--timeout",
            type=float,
            default=drain.IDLE_TIMEOUT_SECONDS,
            metavar="SECONDS",
            help="With --once, fail after this long without progress (default: %(default)s).",
        )
        self.add_source(parser)
        self.add_health_port(parser)

    def handle(self, *args: Any, once: bool, timeout: float, **options: Any) -> None:
        require_delivery()
        source = self.parse_source_option(options)
        self.stop_on_signals()
        self.tune_garbage_collector()
        self.serve_health(options["health_port"], partial(drain.is_making_progress, monotonic()))
        if not once:
            self.write_line("Relaying. Stop with SIGTERM or Ctrl-C.")
            drain.relay_until_stopped(source, self.stop)
            process.close_relays(min(conf.close_timeout_s, 4))
            return
        is_drained = drain.relay_until_empty(source, self.stop, timeout)
        process.close_relays(min(conf.close_timeout_s, 4 if is_drained else 1))
        if not is_drained:
            raise CommandError("Some events are still unsent. Run streaming_status to find why.")
        backlogs = backlog.measure_all_backlogs(source=source).values()
        if parked_count := sum(map(backlog.count_parked, backlogs)):
            self.write_line(f"Nothing is left to send; {parked_count} parked.")
        elif waiting_count := sum(item.waiting_count for item in backlogs):
            self.write_line(f"Nothing is left to send; {waiting_count} left to running processes.")
        else:
            self.write_line("Nothing is left to send.")
