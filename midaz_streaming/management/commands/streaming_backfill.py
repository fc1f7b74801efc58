"""The `streaming_backfill` command."""

from argparse import ArgumentParser
from typing import Any

from django.core.management.base import CommandError

from midaz_streaming.audit.plan import TENANT_REQUIRED
from midaz_streaming.audit.report import AuditOptions, Finding, Report
from midaz_streaming.backends import get_backend_class
from midaz_streaming.backends.kafka import KafkaBackend
from midaz_streaming.conf import conf
from midaz_streaming.formatting import format_count
from midaz_streaming.management.auditing import AuditingCommand, require_topic
from midaz_streaming.management.base import parse_time, require_delivery


class Command(AuditingCommand):
    help = "Publish the events that stored rows lack, such as those from before going live."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "--send", action="store_true", help="Send them. Without this, only count."
        )
        parser.add_argument(
            "--before",
            type=parse_time,
            metavar="TIME",
            help="Only rows created before this time, when streaming was switched on. They are "
            "taken even if they are older than the event log.",
        )
        parser.add_argument(
            "--include-updated",
            action="store_true",
            help="Of those older rows, also take the ones that were updated since TIME.",
        )
        parser.add_argument(
            "--include-suppressed",
            action="store_true",
            help="Also publish the rows that were written inside suppress() or by loaddata.",
        )
        parser.add_argument(
            "--refresh",
            action="store_true",
            help="Also publish the rows whose last event was built under an earlier mapping.",
        )
        self.add_confirm_deletions(parser)
        self.add_workers(parser)
        super().add_arguments(parser)

    def handle(self, *args: Any, send: bool, **options: Any) -> None:
        if send:
            require_delivery()
        if conf.tenant_context and not options["tenant"]:
            raise CommandError(TENANT_REQUIRED)
        has_topic = bool(conf.brokers) and issubclass(get_backend_class(), KafkaBackend)
        if has_topic:
            require_topic()
        audit_options = AuditOptions(
            repair=send,
            confirm_deletions=options["confirm_deletions"],
            is_backfill=True,
            before=parse_time(options["before"]) if options["before"] else None,
            include_updated=options["include_updated"],
            include_suppressed=options["include_suppressed"],
            refresh=options["refresh"],
            worker_count=self.get_worker_count(options),
        )
        report = self.run_audit(self.create_plan(options), audit_options, has_topic=has_topic)
        self._write_counts(report, audit_options)
        if not send:
            self.write_line("Nothing was sent. Add --send to send them.")
            return
        totals = report.totals
        self.write_line(f"Sent {totals['published']:,}.")
        if totals["parked"] or totals["busy_rows"]:
            raise CommandError(
                f"Not all were sent: {totals['parked']:,} were parked, and {totals['busy_rows']:,} "
                "rows were busy. See streaming_status. A second run publishes nothing twice."
            )

    def _write_counts(self, report: Report, options: AuditOptions) -> None:
        counts = ", ".join(f"{count:,} {key}" for key, count in sorted(report.repairs.items()))
        total = format_count(report.repairs.total(), "event")
        self.write_line(
            f"Found {total} to publish: {counts}." if counts else f"Found {total} to publish."
        )
        if unknown_count := report.findings[Finding.UNKNOWN]:
            option = "--include-updated" if options.before else "--before TIME"
            self.write_line(
                f"Left out {format_count(unknown_count, 'row')} that may have been published "
                f"already. If they are just older than the event log, {option} takes them too."
            )
        if options.refresh:
            del report.totals["outdated"]
        self.write_notes(report)
