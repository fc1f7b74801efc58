"""The base class of the management commands, and their configuration checks."""

import gc
import re
import signal
import threading
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from typing import Any

from confluent_kafka import KafkaException
from django.core.exceptions import ImproperlyConfigured
from django.core.management.base import BaseCommand, CommandError
from django.db import Error
from django.utils import timezone

from midaz_streaming import checks
from midaz_streaming.backends import get_backend_class
from midaz_streaming.backends.kafka import KafkaBackend
from midaz_streaming.conf import conf, parsers
from midaz_streaming.consumer.registry import HandlerRegistry
from midaz_streaming.contract import headers
from midaz_streaming.exceptions import StreamingError
from midaz_streaming.redaction import describe_error, escape_unprintable
lazy from midaz_streaming.management.health import run_health_server

# The default threshold would traverse each batch of events several times.
_GC_THRESHOLD = 100_000
_AGE = re.compile(r"([0-9]{1,5}) ?([mhd])")
_AGE_UNITS = {"m": "minutes", "h": "hours", "d": "days"}


class StreamingCommand(BaseCommand):
    """A command that leaves the process as it found it, since `call_command()` may run it."""

    def execute(self, *args: Any, **options: Any) -> str | None:
        """Run the command, and report configuration, Kafka and database errors in one line."""
        self.stop = threading.Event()
        try:
            with ExitStack() as self.exit_stack:
                return super().execute(*args, **options)
        except (ImproperlyConfigured, StreamingError) as error:
            raise CommandError(escape_unprintable(error)) from error
        except (KafkaException, Error) as error:
            raise CommandError(
                f"{describe_error(error)}. Run streaming_status to find why."
            ) from error

    def write_line(self, line: object) -> None:
        """Write `line` to stdout, with its control characters escaped."""
        self.stdout.write(escape_unprintable(line))
        self.stdout.flush()

    def stop_on_signals(self) -> None:
        """Until the command ends, make SIGTERM and SIGINT set `self.stop`."""

        def request_stop(*_: object) -> None:
            # In a thread, because the signal may have interrupted a holder of the event's lock.
            threading.Thread(target=self.stop.set).start()

        if threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGTERM, signal.SIGINT):
                # `None` stands for a handler that was not installed from Python.
                previous_handler = signal.signal(signal_number, request_stop) or signal.SIG_DFL
                self.exit_stack.callback(signal.signal, signal_number, previous_handler)

    def tune_garbage_collector(self) -> None:
        """Until the command ends, collect less often and skip the objects that exist now."""
        self.exit_stack.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(_GC_THRESHOLD)
        if not gc.get_freeze_count():  # Otherwise, `unfreeze()` would undo the project's freeze.
            gc.freeze()
            self.exit_stack.callback(gc.unfreeze)

    def serve_health(self, port: int | None, is_healthy: Callable[[], bool]) -> None:
        """Until the command ends, report `is_healthy()` over HTTP, unless `port` is `None`."""
        if port is not None:
            self.exit_stack.enter_context(run_health_server(port, is_healthy))

    @staticmethod
    def add_health_port(parser: ArgumentParser) -> None:
        """Add the option `--health-port`, whose value is for `serve_health()`."""
        parser.add_argument(
            "--health-port",
            type=int,
            metavar="PORT",
            help="Answer HTTP GET on this port: 200 while the process makes progress, else 503.",
        )

    @staticmethod
    def add_source(parser: ArgumentParser) -> None:
        """Add the option `--source`, which `parse_source_option()` reads."""
        parser.add_argument(
            "--source",
            metavar="NAME",
            help="Work on the events stored under this source, such as this service's old name.",
        )

    @staticmethod
    def parse_source_option(options: dict[str, Any]) -> str:
        """Return the value of `--source`, or else this service's source."""
        try:
            return parsers.parse_source((options["source"] or conf.source).strip())
        except ValueError as error:
            raise CommandError(f"--source {error}.") from None

    @staticmethod
    def add_idle_exit(parser: ArgumentParser) -> None:
        """Add the option `--idle-exit`."""
        parser.add_argument(
            "--idle-exit",
            type=float,
            metavar="SECONDS",
            help="Exit once the topics are read to their end and no work has come for this long.",
        )


def parse_time(value: object) -> datetime:
    """Parse an option that is an ISO 8601 time, by default in the current zone, or an age."""
    text = str(value).strip()
    if age := _AGE.fullmatch(text.lower()):
        return datetime.now(UTC) - timedelta(**{_AGE_UNITS[age[2]]: int(age[1])})
    try:
        time = datetime.fromisoformat(text.upper())
    except ValueError:
        raise ArgumentTypeError(
            "write it as 2027-01-31 or 2027-01-31T09:00:00Z, or as an age such as 90m, 36h or 2d"
        ) from None
    return time if timezone.is_aware(time) else timezone.make_aware(time)


def require_delivery() -> None:
    """Raise `CommandError` unless published events reach a consumer."""
    conf.require_valid_configuration()
    if not conf.enabled:
        raise CommandError(
            "Streaming is off, so this command can send nothing. Set STREAMING_ENABLED=true."
        )
    if not get_backend_class().delivers:
        raise CommandError(
            "This STREAMING_BACKEND reaches no consumer, so this command can send nothing. Set "
            "STREAMING_BACKEND=kafka."
        )


def require_brokers() -> None:
    """Check the settings for reading Kafka, which works whether or not publishing is on."""
    if problems := [error.msg for error in checks.check_setting_values()] or KafkaBackend.check():
        raise CommandError(" ".join(problems))
    if not (conf.consumer_brokers or conf.brokers):
        raise CommandError("Set STREAMING_BROKERS or STREAMING_CONSUMER_BROKERS.")


def require_consumer(registry: HandlerRegistry) -> tuple[str, ...]:
    """Check the settings for consuming, and return the producers to read."""
    require_brokers()
    if not conf.consumer_enabled:
        raise CommandError("STREAMING_CONSUMER_ENABLED is false, so no consumer may start.")
    if not conf.consumer_group:
        raise CommandError("Set STREAMING_CONSUMER_GROUP to this service's Kafka consumer group.")
    require_dead_letter_topic()
    if not registry.handlers:
        raise CommandError(
            "No handler is registered. Put @handler functions in an app's streaming.py."
        )
    if not (sources := registry.list_sources()):
        raise CommandError("Set STREAMING_CONSUMER_APPS to the producers to read, such as ledger.")
    _reject_unsupported_settings(sources)
    return sources


def require_dead_letter_topic() -> str:
    """Return the name of this service's dead-letter topic, or raise if its source is not set."""
    if not conf.cloudevents_source:
        raise CommandError(
            "Set STREAMING_CLOUDEVENTS_SOURCE, which names this service's dead-letter topic."
        )
    return headers.get_dead_letter_topic_name(conf.cloudevents_source)


def _reject_unsupported_settings(sources: tuple[str, ...]) -> None:
    """Raise if a setting of lib-streaming asks to read or trust anything but `sources`."""
    topics = [headers.get_topic_name(source) for source in sources]
    for name, values, actual_values in (
        ("TOPICS", conf.consumer_topics, topics),
        ("EXPECT_SOURCES", conf.consumer_expect_sources, sources),
    ):
        if values and set(values) != set(actual_values):
            raise CommandError(
                f"STREAMING_CONSUMER_{name} is {','.join(values)}, but this consumer would use "
                f"{','.join(actual_values)}. Remove it, and name the producers in "
                "STREAMING_CONSUMER_APPS."
            )
    if conf.consumer_require_signatures:
        raise CommandError(
            "STREAMING_CONSUMER_REQUIRE_SIGNATURES is true, but this app can't verify signatures."
        )
    if conf.consumer_commands:
        raise CommandError(
            "STREAMING_CONSUMER_COMMANDS is set, but this app does not read command topics."
        )
