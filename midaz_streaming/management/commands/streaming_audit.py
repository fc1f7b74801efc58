"""The `streaming_audit` command."""

import json
from argparse import ArgumentParser
from datetime import UTC, datetime
from typing import Any

from django.core.management.base import CommandError

from midaz_streaming.audit.report import AuditOptions, Finding, Report
from midaz_streaming.formatting import format_count
from midaz_streaming.management.auditing import AuditingCommand, require_topic
from midaz_streaming.management.base import parse_time, require_delivery

_DESCRIPTIONS = frozendict(
    {
        Finding.MISSING: "should have an event, and have none",
        Finding.STALE: "have changed since their last event",
        Finding.ALTERED: "differ from a published event in a way that no event can correct",
        Finding.ORPHAN: "have events, but are gone from the database",
        Finding.LOST: "have an event that the topic should still hold, and does not",
        Finding.UNKNOWN: "may have events that this audit can't see",
    }
)


class Command(AuditingCommand):
    help = "Compare the tracked tables, the event log and the topic. Exits 1 if they differ."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "--since",
            type=parse_time,
            metavar="TIME",
            help="Only rows and events from this time on, such as 2027-01-31 or 2d.",
        )
        parser.add_argument(
            "--repair", action="store_true", help="Publish the events that are missing."
        )
        self.add_confirm_deletions(parser)
        parser.add_argument("--json", action="store_true", help="Print the result as JSON.")
        parser.add_argument(
            "--ids", type=int, default=10, metavar="N", help="Name N rows of each kind. Default 10."
        )
        super().add_arguments(parser)

    def handle(self, *args: Any, repair: bool, **options: Any) -> None:
        since = parse_time(options["since"]) if options["since"] else None
        if since and since > datetime.now(UTC):
            raise CommandError("--since is in the future, so nothing would be compared.")
        require_topic()
        if repair:
            require_delivery()
        audit_options = AuditOptions(
            since=since,
            repair=repair,
            confirm_deletions=options["confirm_deletions"],
            max_ids=options["ids"],
        )
        report = self.run_audit(self.create_plan(options), audit_options, has_topic=True)
        if options["json"]:
            self.stdout.write(json.dumps(_serialize_report(report), indent=2))
        else:
            self._write_findings(report)
            self.write_notes(report)
            self._write_outcome(report, repair=repair)
        if not report.is_clean:
            raise CommandError(
                "The tables and the topic differed. Audit again to see what is left."
                if repair
                else "The tables and the topic differ."
            )

    def _write_findings(self, report: Report) -> None:
        rows = format_count(report.totals["rows"], "row")
        self.write_line(f"Compared {rows} with {format_count(report.totals['events'], 'event')}.")
        for finding, description in _DESCRIPTIONS.items():
            count, named_rows = report.findings[finding], report.ids[finding]
            suffix = f" (rows that {description})" if count else ""
            self.write_line(f"{finding.capitalize()}: {count:,}{suffix}")
            for row in named_rows:
                tenant = f" of tenant {row['tenant']}" if "tenant" in row else ""
                self.write_line(f"  {row['resource']} {row['id']}{tenant}")
            if 0 < len(named_rows) < count:
                self.write_line(f"  and {count - len(named_rows):,} more")
        if not report.is_log_complete:
            self.write_line(
                f"The audit can see back to {report.sees_back_to:%Y-%m-%d %H:%M:%S} UTC."
            )
            if report.findings[Finding.UNKNOWN]:
                self.write_line(
                    "If older rows were never published, streaming_backfill publishes them."
                )

    def _write_outcome(self, report: Report, *, repair: bool) -> None:
        totals = report.totals
        if report.is_clean:
            self.write_line("No difference was found.")
        elif repair:
            self.write_line(f"Published {format_count(totals['published'], 'event')}.")
        elif report.repairs:
            events = format_count(report.repairs.total(), "event")
            self.write_line(f"--repair would publish {events}.")
        if totals["parked"]:
            self.write_line(
                f"Parked {totals['parked']:,} more. streaming_status says how to send them."
            )
        if totals["unrepairable"]:
            self.write_line(
                f"No event can repair {totals['unrepairable']:,} of the rows. Correct them, or "
                "name them in STREAMING_AUDIT_EXCLUDE."
            )


def _serialize_report(report: Report) -> dict[str, Any]:
    totals = report.totals
    return {
        "clean": report.is_clean,
        "rows": totals["rows"],
        "events": totals["events"],
        "counts": {finding: report.findings[finding] for finding in Finding},
        "ids": {finding: report.ids[finding] for finding in Finding},
        "sees_back_to": report.sees_back_to and report.sees_back_to.isoformat(),
        "log_complete": report.is_log_complete,
        "imported": totals["imported"],
        "outdated": totals["outdated"],
        "withheld": {
            name: totals[name] for name in ("suppressed", "discarded", "created_canceled")
        },
        "foreign": {"records": totals["foreign_records"], "events": totals["foreign_events"]},
        "left_out": {"parked": totals["parked_rows"], "busy": totals["busy_rows"]},
        "published": totals["published"],
        "parked": totals["parked"],
        "unrepairable": totals["unrepairable"],
        "notes": report.notes,
    }
