import json
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from django.conf import settings
from django.core.management.base import CommandError
from django.urls import NoReverseMatch, reverse

from midaz_streaming.conf import conf
from midaz_streaming.contract.compatibility import compare_asyncapi_documents, compare_manifests
from midaz_streaming.contract.manifest import build_asyncapi_document, build_manifest
from midaz_streaming.management.base import StreamingCommand
from midaz_streaming.mapping.registry import build_payload_schemas
from midaz_streaming.redaction import describe_error, escape_unprintable


class Command(StreamingCommand):
    help = "Print the manifest, which lists the event types that this project publishes."
    requires_system_checks = ()  # CI has no brokers to name.

    def add_arguments(self, parser: ArgumentParser) -> None:
        mode = parser.add_mutually_exclusive_group()
        mode.add_argument(
            "--check",
            type=Path,
            metavar="FILE",
            help="Compare with a saved AsyncAPI document or manifest, and exit 1 if a change "
            "would break its consumers. Only an AsyncAPI document has payloads to compare.",
        )
        mode.add_argument("--asyncapi", action="store_true", help="Print an AsyncAPI 3 document.")

    def handle(self, *args: Any, **options: Any) -> None:
        # Building the schemas validates the mappings, whether or not streaming is enabled.
        asyncapi = build_asyncapi_document(conf.source, build_payload_schemas())
        manifest = build_manifest(conf.source, _get_route_path(), outbox=conf.outbox)
        path = options["check"]
        if path is None:
            self.stdout.write(json.dumps(asyncapi if options["asyncapi"] else manifest, indent=2))
            return
        try:
            saved = json.loads(Path(path).read_bytes())
            has_payloads = "asyncapi" in saved
            if has_payloads:
                comparison = compare_asyncapi_documents(saved, asyncapi)
            else:
                comparison = compare_manifests(saved, manifest)
        except (
            OSError,
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            RecursionError,
        ) as error:
            raise CommandError(
                f"{path} is not a readable manifest or AsyncAPI document: {describe_error(error)}"
            ) from None
        for notice in comparison.replaced_versions:
            self.write_line(f"{notice}. Its consumers must handle the new version.")
        if not has_payloads:
            self.write_line("Payloads were not compared. For that, save the output of --asyncapi.")
        if comparison.breaking_changes:
            changes = "; ".join(comparison.breaking_changes)
            raise CommandError(escape_unprintable(f"Consumers of {path} would break: {changes}."))
        self.write_line(f"Every event of {path} is still published.")


def _get_route_path() -> str:
    urlconf = getattr(settings, "ROOT_URLCONF", "midaz_streaming.urls")
    try:
        return reverse("midaz_streaming:manifest", urlconf)
    except NoReverseMatch:
        return "/v1/streaming/manifest"
