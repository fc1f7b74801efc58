"""The snapshot file: JSON Lines of structured CloudEvents, optionally compressed with Zstandard.

The first line is a `snapshot.started` event with the offsets to continue from. The last is a
`snapshot.completed` event with the number of events between the two.
"""

import os
from collections.abc import Iterable, Iterator
from datetime import datetime
from functools import lru_cache
from itertools import islice
from typing import Any, Literal, NamedTuple
lazy from compression import zstd

import msgspec

from midaz_streaming.contract import headers
from midaz_streaming.contract.decode import decode_document
from midaz_streaming.contract.event import Event
from midaz_streaming.contract.serialization import InvalidEvent, serialize_time
from midaz_streaming.exceptions import StreamingError

type FilePath = str | os.PathLike[str]

# "true" on the event that holds an entity's current state.
ENTITY_STATE = "ce-snapshotstate"
_STARTED, _COMPLETED = "snapshot.started", "snapshot.completed"
# A payload has at most 1 MiB, which an editor that escapes non-ASCII text can triple.
_MAX_LINE_LENGTH = 4 << 20
_encode_json = msgspec.json.Encoder().encode


class InvalidSnapshotError(StreamingError):
    """A file is not a complete snapshot."""


class SnapshotHeader(NamedTuple):
    """What a snapshot covers. Empty `resources` or `tenants` mean all of them."""

    id: str
    source: str
    topic: str
    topic_id: str
    offsets: dict[int, int]
    resources: list[str]
    tenants: list[str]
    event_count: int = 0


class _StartedPayload(msgspec.Struct, rename="camel"):
    format: Literal[1]
    topic: str
    topic_id: str
    offsets: dict[int, int]
    resources: list[str]
    tenants: list[str]


class _CompletedPayload(msgspec.Struct, rename="camel"):
    event_count: int


def is_entity_state(event: Event) -> bool:
    """Return whether `event` includes every change of its entity up to `event.sequence`."""
    return event.headers.get(ENTITY_STATE) == "true"


def is_compressed(path: FilePath) -> bool:
    """Return whether the file's name selects Zstandard."""
    return os.fspath(path).lower().endswith(".zst")


def encode_events(events: Iterable[Event], *, compress: bool) -> bytes:
    """Return the lines of `events`. The results of several calls can be concatenated."""
    lines = []
    for event in events:
        # `Event.structured()` validates the attributes and the body, and takes ten times as long.
        names = _get_attribute_names(tuple(event.headers))
        document: dict[str, Any] = dict(zip(names, event.headers.values(), strict=True))
        document.pop("", None)
        document["data"] = msgspec.Raw(event.body)
        lines.append(_encode_json(document))
    text = b"\n".join([*lines, b""])
    return zstd.compress(text, level=1) if compress else text


def build_started_event(header: SnapshotHeader, time: datetime) -> Event:
    """Return the event of the first line."""
    payload = _StartedPayload(
        1, header.topic, header.topic_id, header.offsets, header.resources, header.tenants
    )
    return _build_boundary_event(_STARTED, header.id, header.source, time, payload)


def build_completed_event(header: SnapshotHeader, time: datetime) -> Event:
    """Return the event of the last line."""
    payload = _CompletedPayload(header.event_count)
    return _build_boundary_event(_COMPLETED, f"{header.id}-completed", header.source, time, payload)


def read_snapshot_header(path: FilePath) -> SnapshotHeader:
    """Validate the whole file, and return its header.

    Raises:
        InvalidSnapshotError: The file is unreadable, truncated or not a snapshot.
    """
    lines = _read_lines(path)
    first_line = next(lines, None)
    if first_line is None:
        raise InvalidSnapshotError(f"{path} is empty.")
    last_event = first_event = _decode_line(path, *first_line)
    started = _decode_boundary(path, first_event, _STARTED, _StartedPayload)
    if started is None:
        raise InvalidSnapshotError(
            f"{path} is not a file from streaming_snapshot: its first line is not {_STARTED}."
        )
    line_count = 0
    for line in lines:
        last_event = _decode_line(path, *line)
        line_count += 1
    completed = _decode_boundary(path, last_event, _COMPLETED, _CompletedPayload)
    if completed is None:
        raise InvalidSnapshotError(
            f"{path} is truncated: its last line is not {_COMPLETED}. Copy or write it again."
        )
    if completed.event_count != line_count - 1:
        raise InvalidSnapshotError(
            f"{path} has {line_count - 1:,} events, but was written with "
            f"{completed.event_count:,}. Copy or write it again."
        )
    return SnapshotHeader(
        first_event.id,
        first_event.source,
        started.topic,
        started.topic_id,
        started.offsets,
        started.resources,
        started.tenants,
        completed.event_count,
    )


def iter_snapshot_events(path: FilePath, skip: int = 0) -> Iterator[Event]:
    """Yield the events of a file that `read_snapshot_header` accepts, but for the first `skip`."""
    previous_line = None
    for line in islice(_read_lines(path), 1 + skip, None):
        if previous_line is not None:
            yield _decode_line(path, *previous_line)
        previous_line = line


@lru_cache(maxsize=64)
def _get_attribute_names(header_names: tuple[str, ...]) -> list[str]:
    """Return the attribute of each header, or "" for a copy under the standard binding's name."""
    return [
        name.removeprefix(headers.PREFIX) if name.startswith(headers.PREFIX) else ""
        for name in header_names
    ]


def _build_boundary_event(
    key: str, event_id: str, source: str, time: datetime, payload: msgspec.Struct
) -> Event:
    event_headers = {
        headers.SPEC_VERSION: "1.0",
        headers.ID: event_id,
        headers.SOURCE: source,
        headers.TYPE: f"studio.lerian.{source}.{key}",
        headers.TIME: serialize_time(time),
        headers.CONTENT_TYPE: headers.JSON,
    }
    return Event(event_headers, _encode_json(payload))


def _decode_boundary[T](path: FilePath, event: Event, key: str, payload_type: type[T]) -> T | None:
    if event.key != key:
        return None
    try:
        return msgspec.json.decode(event.body, type=payload_type)
    except msgspec.MsgspecError as error:
        raise InvalidSnapshotError(f"{path} has an invalid {key} line: {error}.") from None


def _decode_line(path: FilePath, line_number: int, line: str) -> Event:
    try:
        return decode_document(line.encode())
    except InvalidEvent as error:
        problem = "is invalid" if line.endswith("\n") else "is truncated"
        raise InvalidSnapshotError(f"Line {line_number} of {path} {problem}: {error}.") from None


def _read_lines(path: FilePath) -> Iterator[tuple[int, str]]:
    """Yield each line that is not blank, with its number."""
    open_file: Any = zstd.open if is_compressed(path) else open
    try:
        with open_file(path, "rt", encoding="utf-8-sig") as file:
            for line_number, line in enumerate(
                iter(lambda: file.readline(_MAX_LINE_LENGTH), ""), 1
            ):
                if len(line) == _MAX_LINE_LENGTH:
                    raise InvalidSnapshotError(f"Line {line_number} of {path} is over 4 MiB.")
                if not line.isspace():
                    yield line_number, line
    except EOFError:
        raise InvalidSnapshotError(f"{path} is truncated. Copy or write it again.") from None
    except UnicodeError:
        raise InvalidSnapshotError(
            f"{path} is not UTF-8. It is truncated, was saved in another encoding, or is "
            "compressed and needs a name that ends in .zst."
        ) from None
    except (OSError, zstd.ZstdError) as error:
        raise InvalidSnapshotError(f"{path} can't be read: {error}.") from None
