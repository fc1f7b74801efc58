"""The `streaming_snapshot` command."""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from django.core.management.base import CommandError

from midaz_streaming.audit.report import Finding, Report
from midaz_streaming.audit.snapshot import SnapshotWriter
from midaz_streaming.conf import conf
from midaz_streaming.formatting import format_count
from midaz_streaming.management.auditing import AuditingCommand, require_topic


class Command(AuditingCommand):
    help = "Write the history to a file for streaming_consume --snapshot. Publishes nothing."
    tenant_help = "Only this tenant's events. It can be repeated."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "--output",
            required=True,
            metavar="FILE",
            help="The JSON Lines file to write. It is compressed if its name ends in .zst.",
        )
        self.add_workers(parser)
        super().add_arguments(parser)

    def handle(self, *args: Any, output: str | Path, **options: Any) -> None:
        require_topic()
        if not conf.outbox:
            raise CommandError(
                "A snapshot needs STREAMING_OUTBOX, because without it nothing shows which events "
                "a row's state includes."
            )
        worker_count, report = self.get_worker_count(options), Report()
        plan = self.create_plan(options, is_tenant_filter=True)
        with self.track_progress(report) as show_progress:
            writer = SnapshotWriter(plan, report, self.stop, show_progress)
            writer.write_file(Path(output).expanduser(), worker_count)
        self.write_line(f"Wrote {format_count(report.totals['written'], 'event')} to {output}.")
        self.write_notes(report)
        if altered_count := report.findings[Finding.ALTERED]:
            row_ids = ", ".join(row["id"] for row in report.ids[Finding.ALTERED])
            self.write_line(
                f"The file has the stored amounts for {format_count(altered_count, 'event')} that "
                f"had others when published. The transactions include {row_ids}."
            )
