"""The event types that this application publishes."""

import re
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, is_dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any
lazy from difflib import get_close_matches

import msgspec

from midaz_streaming.contract import headers
from midaz_streaming.contract.lifecycle import STATUS_AFTER
from midaz_streaming.contract.serialization import InvalidEvent
lazy from midaz_streaming.contract import midaz

_NAME = re.compile(r"[A-Za-z0-9_-]{1,128}")
_VERSION = re.compile(r"(0|[1-9][0-9]*)(\.(0|[1-9][0-9]*)){2}([-+][0-9A-Za-z.+-]+)?")
_PATTERN = re.compile(r"\*|[A-Za-z0-9_*-]+\.[A-Za-z0-9_*-]+")


@dataclass(frozen=True)
class EventType:
    """One type of event, such as `EventType("payout", "requested")`.

    Args:
        resource_type: The first half of the event key.
        event_type: The second half of the event key.
        schema_version: The semantic version of the payload. Each major is a type of its own.
        description: A summary for the manifest.
        data_schema: The URI of a schema, published as `ce-dataschema`.
        payload_type: A msgspec struct or a dataclass. `publish()` validates the payload against
            it, and the AsyncAPI document has its schema.

    Raises:
        InvalidEvent: If an argument is not valid.
    """

    resource_type: str
    event_type: str
    _: KW_ONLY
    schema_version: str = "1.0.0"
    description: str = ""
    data_schema: str = ""
    payload_type: type | None = None

    def __post_init__(self) -> None:
        for name in (self.resource_type, self.event_type):
            if not isinstance(name, str) or not _NAME.fullmatch(name):
                raise InvalidEvent(
                    f"{name!r} is not a legal resource or event name: use up to 128 letters, "
                    "digits, underscores and hyphens, with no dots"
                )
        if not _VERSION.fullmatch(str(self.schema_version)):
            raise InvalidEvent(f"schema_version must look like 1.0.0, not {self.schema_version!r}")
        headers.validate_header(headers.SCHEMA_VERSION, self.schema_version)
        if self.data_schema:
            headers.validate_header(headers.DATA_SCHEMA, self.data_schema)
        if self.payload_type is not None:
            _validate_payload_type(self.payload_type)

    @cached_property
    def event_key(self) -> str:
        """The name that consumers select by, such as `payout.requested`."""
        return f"{self.resource_type}.{self.event_type}"

    @cached_property
    def key(self) -> str:
        """The name in the catalog: the event key, with `.v2` and so on for other majors."""
        major = headers.get_major_version(self.schema_version)
        return self.event_key if major == 1 else f"{self.event_key}.v{major}"

    def validate_payload(self, body: bytes) -> None:
        """Raise `InvalidEvent` if the JSON in `body` does not match `payload_type`."""
        if self.payload_type is None:
            return
        try:
            decoded: Any = msgspec.json.decode(body, type=self.payload_type)
            _reject_numeric_decimals(msgspec.json.decode(body), msgspec.to_builtins(decoded), "$")
        except msgspec.ValidationError as error:
            raise InvalidEvent(
                f"the payload of {self.key} does not match {self.payload_type.__name__}: {error}"
            ) from None


def _validate_payload_type(payload_type: object) -> None:
    if not isinstance(payload_type, type) or not (
        issubclass(payload_type, msgspec.Struct) or is_dataclass(payload_type)
    ):
        raise InvalidEvent(
            f"payload_type must be a msgspec.Struct or dataclass type, not {payload_type!r}"
        )
    try:
        msgspec.json.schema(payload_type)
    except (TypeError, NameError) as error:
        raise InvalidEvent(
            f"payload_type {payload_type.__name__} has no JSON Schema: {error}"
        ) from None


def _reject_numeric_decimals(actual: Any, expected: Any, path: str) -> None:
    """msgspec decodes a JSON number into a `Decimal`, but the schema promises a string."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        for name in actual.keys() & expected.keys():
            _reject_numeric_decimals(actual[name], expected[name], f"{path}.{name}")
    elif isinstance(actual, list) and isinstance(expected, (list, tuple)):
        for index, (item, expected_item) in enumerate(zip(actual, expected, strict=False)):
            _reject_numeric_decimals(item, expected_item, f"{path}[{index}]")
    elif isinstance(actual, (int, float)) and isinstance(expected, str):
        raise msgspec.ValidationError(
            f"Expected `Decimal`, got `{type(actual).__name__}` - at `{path}`"
        )


#: Every event type, by `EventType.key`.
catalog = {key: EventType(*key.split(".")) for key in STATUS_AFTER}
#: The keys of Midaz's events that were registered by name, and so have Midaz's schema.
registered_midaz_keys: set[str] = set()
_default_keys: set[str] = set()


def register(event_type: EventType | str) -> EventType:
    """Add an event type to the catalog and the manifest, so that `publish()` accepts it.

    Args:
        event_type: The type, or the key of one of Midaz's events, such as `"fee_charge.applied"`.

    Raises:
        InvalidEvent: If the key is not one of Midaz's, or is registered with another definition.
    """
    if isinstance(event_type, str):
        key = event_type.strip()
        if key not in midaz.EVENT_KEYS:
            [closest] = get_close_matches(key, midaz.EVENT_KEYS, n=1, cutoff=0)
            raise InvalidEvent(
                f"{key!r} is not one of Midaz's events. Did you mean {closest!r}? For one of your "
                "own, register an EventType."
            )
        registered_midaz_keys.add(key)
        return register_default(EventType(*key.split(".")))
    if event_type.key in _default_keys:
        _default_keys.remove(event_type.key)
        catalog[event_type.key] = event_type
    if catalog.setdefault(event_type.key, event_type) != event_type:
        raise InvalidEvent(f"{event_type.key} is already registered with another definition")
    return event_type


def register_default(event_type: EventType) -> EventType:
    """Add a type unless the project registers its own under that key, before or after this call."""
    if event_type.key not in catalog:
        _default_keys.add(event_type.key)
    return catalog.setdefault(event_type.key, event_type)


def get_event_type(key: str) -> EventType:
    """Return a type by its key, or by its event key if only one major has that."""
    if key in catalog:
        return catalog[key]
    majors = [entry for entry in catalog.values() if entry.event_key == key]
    if len(majors) == 1:
        return majors[0]
    matches = get_close_matches(str(key), catalog, n=1, cutoff=0.8)
    hint = f"did you mean {matches[0]!r}?" if matches else "register it in your app's streaming.py"
    raise InvalidEvent(f"unknown event key {key!r}: {hint}")


def normalize_pattern(text: str) -> str:
    """Strip an event key or a pattern such as `transaction.*`, or raise `InvalidEvent`."""
    if not isinstance(text, str) or not _PATTERN.fullmatch(text.strip()):
        raise InvalidEvent(
            f"{text!r} is not an event key or pattern, such as transaction.posted or transaction.*"
        )
    return text.strip()


def matches_patterns(key: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)
