"""What streaming_audit, streaming_backfill and streaming_snapshot share."""

from argparse import ArgumentParser
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any

from django.core.management.base import CommandError

from midaz_streaming.audit.auditor import Auditor
from midaz_streaming.audit.plan import Plan
from midaz_streaming.audit.report import AuditOptions, Report, Selection
from midaz_streaming.backends.kafka import KafkaBackend
from midaz_streaming.conf import conf
from midaz_streaming.formatting import format_count
from midaz_streaming.management.base import StreamingCommand
from midaz_streaming.outbox import process

_PROGRESS_INTERVAL_SECONDS = 0.2
_MAX_WORKERS = 64
_PROGRESS_LABELS = frozendict(
    records="Read {:,} records",
    events="Read {:,} entries",
    rows="Read {:,} rows",
    published="Published {:,} events",
    written="Wrote {:,} events",
)


def require_topic() -> None:
    """Raise `CommandError` unless the settings allow reading this service's topic."""
    conf.require_valid_configuration()
    if not conf.brokers:
        raise CommandError("Set STREAMING_BROKERS, so that the topic can be read.")
    if problems := KafkaBackend.check():
        raise CommandError(" ".join(problems))


class AuditingCommand(StreamingCommand):
    """A command that reads the tracked tables."""

    tenant_help = (
        "Where each tenant has its own rows, only this one's; it can be repeated. Elsewhere, the "
        "tenant of rows that have no event yet."
    )

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--resource", help="Only this one, such as transaction or holder.")
        parser.add_argument("--database", help="Only this one. Default: all that have the table.")
        parser.add_argument("--tenant", action="append", help=self.tenant_help)

    @staticmethod
    def add_workers(parser: ArgumentParser) -> None:
        """Add the option `--workers`, which `get_worker_count()` reads."""
        parser.add_argument(
            "--workers", type=int, default=1, metavar="N", help="Use N processes. Default: 1."
        )

    @staticmethod
    def get_worker_count(options: dict[str, Any]) -> int:
        """Return the value of `--workers`."""
        if not 1 <= options["workers"] <= _MAX_WORKERS:
            raise CommandError(f"--workers must be from 1 to {_MAX_WORKERS}.")
        return int(options["workers"])

    @staticmethod
    def add_confirm_deletions(parser: ArgumentParser) -> None:
        """Add the option `--confirm-deletions`."""
        parser.add_argument(
            "--confirm-deletions",
            action="store_true",
            help="Publish deleted even for over 100 rows and over a tenth of a resource.",
        )

    @staticmethod
    def create_plan(options: dict[str, Any], *, is_tenant_filter: bool = False) -> Plan:
        """Return the plan that `--resource`, `--database` and `--tenant` select."""
        tenants = options["tenant"] or []
        if isinstance(tenants, str):
            tenants = [tenants]
        selection = Selection(
            resource=(options["resource"] or "").strip(),
            database=(options["database"] or "").strip(),
            tenants=[tenant.strip() for tenant in tenants],
            is_tenant_filter=is_tenant_filter,
        )
        return Plan(selection)

    def run_audit(self, plan: Plan, audit_options: AuditOptions, *, has_topic: bool) -> Report:
        """Run an audit or a backfill, and return its report."""
        report = Report(audit_options.max_ids)
        try:
            with self.track_progress(report) as show_progress:
                auditor = Auditor(plan, audit_options, report, self.stop, show_progress)
                auditor.run(has_topic=has_topic)
        finally:
            if report.totals["published"]:
                process.close_relays(1)
        return report

    @contextmanager
    def track_progress(self, report: Report) -> Iterator[Callable[[], None]]:
        """Prepare for a long run, and yield a function that shows its progress on a terminal."""
        self.stop_on_signals()
        self.tune_garbage_collector()
        shown_at = 0.0

        def show_progress() -> None:
            nonlocal shown_at
            if self.stderr.isatty() and monotonic() > shown_at + _PROGRESS_INTERVAL_SECONDS:
                shown_at = monotonic()
                totals = report.totals
                counts = [
                    label.format(totals[name])
                    for name, label in _PROGRESS_LABELS.items()
                    if totals[name]
                ]
                line = ". ".join(counts[-2:]) or "Reading the topic"
                self.stderr.write(f"\r{line}.\x1b[K", str, ending="")
                self.stderr.flush()

        try:
            yield show_progress
        finally:
            if shown_at:
                self.stderr.write("\r\x1b[K", str, ending="")

    def write_notes(self, report: Report) -> None:
        """Write what the run has left out, and its notes."""
        totals = report.totals
        for name, noun, text in (
            ("imported", "event", "Imported {} from the topic into the event log."),
            (
                "outdated",
                "row",
                "Outdated: {}. streaming_backfill --refresh publishes entities again.",
            ),
            ("suppressed", "row", "Left out {} whose last write was suppressed."),
            ("discarded", "row", "Left out {} whose last event was discarded."),
            ("created_canceled", "transaction", "Left out {} created as canceled."),
            ("foreign_records", "record", "Skipped {} without a valid event of this source."),
            ("foreign_events", "event", "Skipped {} of tenants that this project does not have."),
            ("parked_rows", "row", "Left out {} with a parked event. See streaming_status."),
            ("busy_rows", "row", "Left out {} that writers were busy with. Run this again."),
        ):
            if totals[name]:
                self.write_line(text.format(format_count(totals[name], noun)))
        for note in report.notes:
            self.write_line(note)
