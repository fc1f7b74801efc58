import json
from argparse import ArgumentParser
from typing import Any

from django.core.management.base import CommandError

from midaz_streaming.contract.ordering import TRANSACTION_RESOURCE
from midaz_streaming.management.base import StreamingCommand
from midaz_streaming.ops.preview import describe_row
from midaz_streaming.ops.status import build_status_report, format_status_report


class Command(StreamingCommand):
    help = "Show whether events reach the broker, and what to do if not. Exits 1 on a problem."
    requires_system_checks = ()  # It reports them itself.

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--json", action="store_true", help="Print the report as JSON.")
        parser.add_argument(
            "--transaction",
            metavar="ID",
            help="Show the timeline of this transaction's events, and the payload it would have.",
        )
        parser.add_argument(
            "--row",
            nargs=2,
            metavar=("RESOURCE", "ID"),
            help="Like --transaction, for a row of any tracked model: --row holder 42.",
        )
        parser.add_argument("--database", help="The database alias of --transaction or --row.")
        parser.add_argument(
            "--tenant", help="The tenant of --transaction or --row, if tenants have their own rows."
        )

    def handle(self, *args: Any, **options: Any) -> None:
        if options["transaction"] is not None:
            self._print_row(TRANSACTION_RESOURCE, options["transaction"], options)
        elif options["row"] is not None:
            resource, row_id = options["row"]
            self._print_row(resource, row_id, options)
        else:
            self._print_report(as_json=options["json"])

    def _print_row(self, resource: str, row_id: object, options: dict[str, Any]) -> None:
        report = describe_row(
            resource.strip(), str(row_id).strip(), options["database"], options["tenant"]
        )
        self.stdout.write(json.dumps(report, indent=2))
        if report["problem"]:
            raise CommandError("This row's event would be parked: see 'problem' above.")

    def _print_report(self, as_json: bool) -> None:
        report = build_status_report()
        if as_json:
            self.stdout.write(json.dumps(report, indent=2))
        else:
            for line in format_status_report(report):
                self.write_line(line)
        if report["problems"]:
            raise CommandError(f"Problems found: {len(report['problems'])}.")
