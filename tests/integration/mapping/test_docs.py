"""The examples of the manual's pages on payloads do what the pages say."""

import json
import shlex
from decimal import Decimal
from pathlib import Path

import pytest
from django.core.management import CommandError

from midaz_streaming import InvalidEvent
from midaz_streaming.checks import Check
from tests.apps.shop.models import Customer, Invoice
from tests.integration.mapping.conftest import remove_invoice_mappings, replace_invoice_mapping
from tests.manual import read_code
from tests.processes import ROOT
from tests.support import run_command


def run_shell_line(line):
    command, _, output_path = line.removeprefix("python manage.py ").partition(" > ")
    output = run_command(*shlex.split(command))
    if output_path:
        Path(output_path).write_text(output)
    return output


def test_ci_recipe_rejects_renamed_key_and_accepts_new_major(sent, track, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [commands] = read_code("changing-payloads.md", "sh")
    save_command, check_command = commands.splitlines()
    track(Invoice, "invoice", fields={"total": "total"})
    run_shell_line(save_command)
    replace_invoice_mapping(track, fields={"amount": "total"})
    with pytest.raises(CommandError, match="'total' was removed or renamed"):
        run_shell_line(check_command)

    remove_invoice_mappings()
    [code] = read_code("changing-payloads.md")
    exec(code, {"track": track, "Invoice": Invoice})
    assert "still published" in run_shell_line(check_command)
    Invoice.objects.create()
    assert [(event.schema_version, list(event.data)) for event in sent.events] == [
        ("1.0.0", ["id", "total"]),
        ("2.0.0", ["id", "amount"]),
    ]


def test_personal_data_example_publishes_no_address(sent, track):
    [code] = read_code("personal-data.md")
    exec(code, {"track": track, "Customer": Customer})
    Customer.objects.create(pk=7, email="ana@example.com").delete()
    created, deleted = sent.events
    assert created.data["email"] == "example.com"
    assert json.dumps(deleted.data) in (ROOT / "docs/personal-data.md").read_text()


def test_custom_event_example_validates_and_publishes(sent, track):
    registration, publication, _ = read_code("custom-events.md")
    namespace = {"__name__": __name__, "merchant": Customer(pk=3), "due": Decimal("9.50")}
    exec(registration + publication, namespace)
    assert [event.data for event in sent.events] == [{"merchant": 3, "amount": "9.5"}]
    with pytest.raises(InvalidEvent, match="does not match Payout"):
        exec(publication, namespace | {"due": None})


def test_checks_page_lists_every_error():
    page = (ROOT / "docs/checks.md").read_text()
    error_ids = [check.build_error("").id for check in Check]
    assert [error_id for error_id in error_ids if f"`{error_id}`" not in page] == []
