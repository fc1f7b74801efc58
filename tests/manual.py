"""Reads the code blocks of the manual, so that tests can run what it shows."""

import re

from tests.processes import ROOT

_BLOCK_PATTERN = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def read_blocks(page_name):
    """Return the language and the text of each fenced block of `docs/<page_name>`."""
    return _BLOCK_PATTERN.findall((ROOT / "docs" / page_name).read_text())


def read_code(page_name, language="python"):
    """Return the text of each block of `docs/<page_name>` that is in `language`."""
    return [text for block_language, text in read_blocks(page_name) if block_language == language]
