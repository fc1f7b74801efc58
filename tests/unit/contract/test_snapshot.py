"""The snapshot file's format."""

import json
from datetime import UTC, datetime

import pytest

from midaz_streaming.contract import snapshot
from midaz_streaming.contract.event import Event

NOW = datetime(2027, 1, 1, tzinfo=UTC)
HEADER = snapshot.SnapshotHeader("id", "ledger", "topic", "topic-id", {0: 7}, [], ["acme"], 3)
EVENTS = [
    Event(
        {
            "ce-specversion": "1.0",
            "ce-id": str(index),
            "ce-source": "ledger",
            "ce-type": "studio.lerian.ledger.holder.created",
            "ce-time": "2027-01-01T00:00:00Z",
        },
        '{"name":"Zoë\u2028\\n","total":1.10}'.encode(),
    )
    for index in range(3)
]


def encode_file(*, compress=False):
    parts = [
        [snapshot.build_started_event(HEADER, NOW)],
        [],
        EVENTS,
        [snapshot.build_completed_event(HEADER, NOW)],
    ]
    return b"".join(snapshot.encode_events(events, compress=compress) for events in parts)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.jsonl", encode_file()),
        ("compressed.jsonl.zst", encode_file(compress=True)),
        ("windows.jsonl", b"\xef\xbb\xbf" + encode_file().replace(b"\n", b"\r\n \r\n")),
        ("no_last_newline.jsonl", encode_file().rstrip()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_file_loads_the_same_after_an_editor(tmp_path, name, content):
    path = tmp_path / name
    path.write_bytes(content)
    assert snapshot.read_snapshot_header(path) == HEADER
    for skip in (0, 2, 3):
        loaded = [
            (event.headers, event.body) for event in snapshot.iter_snapshot_events(path, skip)
        ]
        assert loaded == [(event.headers, event.body) for event in EVENTS[skip:]]


@pytest.mark.parametrize("name", ["plain.jsonl", "compressed.zst"])
def test_file_cut_at_any_byte_is_refused_as_truncated(tmp_path, name):
    path = tmp_path / name
    content = encode_file(compress=snapshot.is_compressed(path))
    for length in range(1, len(content) - 1):
        path.write_bytes(content[:length])
        with pytest.raises(snapshot.InvalidSnapshotError, match="truncated"):
            snapshot.read_snapshot_header(path)


def test_other_files_are_refused_with_the_cause(tmp_path):
    path, lines = tmp_path / "snapshot.jsonl", encode_file().splitlines(keepends=True)
    with pytest.raises(snapshot.InvalidSnapshotError, match="No such file"):
        snapshot.read_snapshot_header(path)
    for content, message in (
        (b"", "is empty"),
        (b"".join(lines[1:]), "not a file from streaming_snapshot"),
        (b"".join(lines[:1] + lines[2:]), "has 2 events, but was written with 3"),
        (b"".join([lines[0], b"text\n", *lines[1:]]), "Line 2 .* is invalid"),
        (encode_file().decode().encode("utf-16"), "not UTF-8"),
        (encode_file().replace(b'"format":1', b'"format":2'), "format"),
        (b"x" * (5 << 20), "over 4 MiB"),
    ):
        path.write_bytes(content)
        with pytest.raises(snapshot.InvalidSnapshotError, match=message):
            snapshot.read_snapshot_header(path)


def test_line_equals_structured_event_without_standard_header_copies():
    event = Event(EVENTS[0].headers | {"ce_id": "0", "content-type": "x"}, EVENTS[0].body)
    line = snapshot.encode_events([event], compress=False)
    assert json.loads(line) == json.loads(EVENTS[0].structured())
