"""Header and topic names, and their limits. Midaz writes `ce-` where the standard has `ce_`."""

import re

from midaz_streaming.contract.serialization import InvalidEvent

PREFIX = "ce-"
STANDARD_PREFIX = "ce_"

SPEC_VERSION = "ce-specversion"
ID = "ce-id"
SOURCE = "ce-source"
TYPE = "ce-type"
TIME = "ce-time"
SCHEMA_VERSION = "ce-schemaversion"
RESOURCE_TYPE = "ce-resourcetype"
EVENT_TYPE = "ce-eventtype"
SUBJECT = "ce-subject"
CONTENT_TYPE = "ce-datacontenttype"
DATA_SCHEMA = "ce-dataschema"
TENANT = "ce-tenantid"
# An extension: "true" on an event that an audit or a backfill built from the stored row.
REPAIRED = "ce-repaired"
# An extension: the id of the tracked row, on an event whose subject is something else.
ROW = "ce-rowid"
# The CloudEvents sequence extension: text that sorts in commit order within an ordering key.
SEQUENCE = "ce-sequence"
STANDARD_CONTENT_TYPE = "content-type"
TRACE = ("traceparent", "tracestate")

JSON = "application/json"
DEFAULT_TENANT = "default"
SOURCE_PATTERN = re.compile(r"[a-z0-9][a-z0-9_-]{0,222}")
MAX_BYTES = {
    ID: 256,
    SOURCE: 223,
    SCHEMA_VERSION: 64,
    RESOURCE_TYPE: 128,
    EVENT_TYPE: 128,
    SUBJECT: 1024,
    CONTENT_TYPE: 256,
    DATA_SCHEMA: 2048,
    TENANT: 256,
}
ILLEGAL_PATTERN = re.compile("[\x00-\x1f\x7f\ud800-\udfff]")
_MAJOR_VERSION_PATTERN = re.compile(r"v?([0-9]{1,9})(\.|$)")


def validate_header(name: str, value: str) -> str:
    """Return `value`, or raise `InvalidEvent` if the header `name` may not have it."""
    if not value.strip():
        raise InvalidEvent(f"{name} is empty")
    if ILLEGAL_PATTERN.search(value):
        raise InvalidEvent(f"{name} holds a control character or invalid Unicode")
    if name in MAX_BYTES and len(value.encode()) > MAX_BYTES[name]:
        raise InvalidEvent(f"{name} is longer than {MAX_BYTES[name]} bytes")
    return value


def get_major_version(schema_version: str) -> int:
    """Return the major number of `schema_version`, or raise `InvalidEvent`."""
    if match := _MAJOR_VERSION_PATTERN.match(schema_version):
        return int(match[1])
    raise InvalidEvent(f"{SCHEMA_VERSION} is not a semantic version")


def format_sequence(sequence: int) -> str:
    """Return the value of `ce-sequence`, padded so that text order equals numeric order."""
    return str(sequence).zfill(19)


def parse_sequence(text: str) -> int:
    """Return the number that `format_sequence` was given, or 0 if `text` is not its result."""
    is_number = len(text) == 19 and text.isascii() and text.isdigit()
    return int(text) if is_number and int(text) < 1 << 63 else 0


def build_standard_headers(headers: dict[str, str]) -> dict[str, str]:
    """Return the `ce-` headers under the names of the standard Kafka binding."""
    return {
        STANDARD_CONTENT_TYPE if name == CONTENT_TYPE else STANDARD_PREFIX + name[3:]: value
        for name, value in headers.items()
        if name.startswith(PREFIX)
    }


def get_type_name(source: str, event_key: str) -> str:
    """Return the `ce-type` of the events that `source` publishes under `event_key`."""
    return f"studio.lerian.{source}.{event_key}"


def get_topic_name(source: str) -> str:
    """Return the topic that `source` publishes to."""
    return f"lerian.streaming.{source}"


def get_source_name(topic: str) -> str:
    """Return the source that publishes to `topic`."""
    return topic.removeprefix(get_topic_name(""))


def get_dead_letter_topic_name(source: str) -> str:
    """Return the topic for the events that `source` fails to handle."""
    return f"{get_topic_name(source)}.dlq"
