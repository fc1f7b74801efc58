"""The tables of docs/architecture.md match the code."""

from midaz_streaming.orm.patches import PATCHES
from midaz_streaming.outbox.record import OutboxStatus
from tests.processes import ROOT

LINES = (ROOT / "docs" / "architecture.md").read_text().splitlines()


def test_page_lists_each_patch_in_a_row_of_its_class():
    undocumented = [
        patch
        for patch in PATCHES
        if not any(
            f"`{patch.owner.__name__}`" in line and f"`{patch.name}`" in line for line in LINES
        )
    ]
    assert undocumented == []


def test_page_has_a_row_for_each_outbox_status():
    first_cells = {line.split("|")[1].strip().upper() for line in LINES if line.startswith("|")}
    assert {status.name for status in OutboxStatus} <= first_cells
