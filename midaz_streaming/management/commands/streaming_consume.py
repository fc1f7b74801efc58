from argparse import ArgumentParser
from datetime import datetime
from typing import Any

from django.core.management.base import CommandError

from midaz_streaming.conf import conf
from midaz_streaming.consumer.registry import registry
from midaz_streaming.consumer.runner import ConsumerRunner
from midaz_streaming.consumer.snapshots import SnapshotLoader
from midaz_streaming.consumer.start_offsets import rewind_group
from midaz_streaming.contract import headers
from midaz_streaming.management.base import StreamingCommand, parse_time, require_consumer
from midaz_streaming.outbox import process


class Command(StreamingCommand):
    help = (
        "Read events from Kafka and run the @handler functions on them. Several of these processes "
        "share the partitions."
    )

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "--concurrency",
            type=int,
            default=1,
            metavar="N",
            help="How many handlers run at once, each with a database connection. Default: 1.",
        )
        start_options = parser.add_mutually_exclusive_group()
        start_options.add_argument(
            "--snapshot",
            action="append",
            default=[],
            metavar="FILE",
            help="Start a new group from a file of streaming_snapshot, or resume loading it. "
            "Repeat the option for each producer.",
        )
        start_options.add_argument(
            "--from-time",
            type=parse_time,
            metavar="TIME",
            help="Read again from this time or age, such as 36h. Handled events are skipped.",
        )
        self.add_idle_exit(parser)
        self.add_health_port(parser)

    def handle(
        self,
        *args: Any,
        concurrency: int,
        snapshot: list[str],
        from_time: datetime | None,
        idle_exit: float | None,
        health_port: int | None,
        **options: Any,
    ) -> None:
        if concurrency < 1:
            raise CommandError("--concurrency must be 1 or more.")
        sources, group = require_consumer(registry), conf.consumer_group
        if all(handler.source not in (None, *sources) for handler in registry.handlers):
            raise CommandError(
                "No handler's source is in STREAMING_CONSUMER_APPS, so none would ever run. Add "
                "the source there, or correct @handler(source=...)."
            )
        runner = ConsumerRunner(registry, group, sources, self.stop, concurrency=concurrency)
        self.serve_health(health_port, runner.is_healthy)
        if from_time is not None:
            for source in sources:
                rewind_group(group, headers.get_topic_name(source), from_time)
        loaders = [SnapshotLoader(path, group, sources) for path in snapshot]
        for loader in loaders:
            self.write_line(
                f"The snapshot of {loader.header.source} has {loader.header.event_count:,} events, "
                f"of which {loader.loaded_count:,} are loaded."
            )
        self.stop_on_signals()
        self.tune_garbage_collector()
        if conf.enabled:
            process.start_polling()
        self.write_line(f"Consuming {', '.join(sources)} as {group}.")
        runner.run(idle_exit, snapshots=loaders)
        self.write_line(
            f"Handled {runner.handled_count}, ignored {runner.duplicate_count} repeats, "
            f"dead-lettered {runner.dead_letter_count}."
        )
