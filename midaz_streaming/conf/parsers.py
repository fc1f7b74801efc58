"""Strict parsers of settings. Each raises `ValueError` with what it expected.

django-environ does the casting, except for booleans: it would read `ture` as false.
"""

import base64
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from django.db.models import Q
from django.utils.module_loading import import_string
lazy from environ import Env

lazy from midaz_streaming.contract.headers import SOURCE_PATTERN

_TRUE_VALUES, _FALSE_VALUES = ("true", "t", "1", "yes", "on"), ("false", "f", "0", "no", "off")
_BROKER = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9_.-]+):([0-9]{1,5})")


def parse_text(value: Any) -> str:
    """Return `value` as text, without surrounding whitespace."""
    return str(value).strip()


def parse_path(value: Any) -> Any:
    """Return a class or function as it is, and anything else as text."""
    return value if callable(value) else parse_text(value)


def parse_name(value: Any) -> str:
    """Return a name. Reject quotes, which Docker's env files keep as a part of the value."""
    if {*parse_text(value)[:1], *parse_text(value)[-1:]} & {'"', "'"}:
        raise ValueError(f"has quotes in its value, {parse_text(value)}. Write it without them")
    return parse_text(value)


def parse_boolean(value: Any) -> bool:
    """Return the boolean that `value` spells, in any case."""
    if parse_text(value).lower() not in _TRUE_VALUES + _FALSE_VALUES:
        raise ValueError(f"must be true or false, not {value!r}")
    return parse_text(value).lower() in _TRUE_VALUES


def build_integer_parser(minimum: int) -> Callable[[Any], int]:
    """Return a parser of integers that are `minimum` or more."""

    def parse_value(value: Any) -> int:
        with suppress(ValueError):
            if (number := int(Env.parse_value(parse_text(value), int))) >= minimum:
                return number
        raise ValueError(f"must be a whole number, {minimum} or more, not {value!r}")

    return parse_value


def build_choice_parser(*options: str) -> Callable[[Any], str]:
    """Return a parser that accepts one of `options`, in any case."""

    def parse_value(value: Any) -> str:
        for option in options:
            if option.lower() == parse_text(value).lower():
                return option
        raise ValueError(f"must be one of {', '.join(options)}, not {value!r}")

    return parse_value


def parse_list(value: Any) -> list[str]:
    """Return the distinct, non-blank items of a collection or of comma-separated text."""
    parts = value if isinstance(value, list | tuple | set) else Env.parse_value(str(value), list)
    return list(dict.fromkeys(filter(None, map(parse_text, parts))))


def parse_source(value: Any) -> str:
    """Return `value` if it is a valid CloudEvents source in Midaz's format."""
    if not isinstance(value, str) or not SOURCE_PATTERN.fullmatch(value):
        raise ValueError(
            "must be up to 223 lower-case letters, digits, hyphens and underscores, starting "
            f"with a letter or digit, not {value!r}"
        )
    return value


def parse_sources(value: Any) -> tuple[str, ...]:
    """Return a list of sources."""
    return tuple(map(parse_source, parse_list(value)))


def parse_brokers(value: Any) -> tuple[str, ...]:
    """Return a list of `host:port` addresses."""
    for broker in parse_list(value):
        match = _BROKER.fullmatch(broker)
        if not match or not 0 < int(match[2]) < 65536:
            description = "an address with credentials" if "@" in str(value) else repr(broker)
            raise ValueError(
                f"must be comma-separated host:port, with no scheme, not {description}"
            )
    return tuple(parse_list(value))


def parse_certificate(value: Any) -> str:
    """Return the PEM text of a base64-encoded certificate."""
    try:
        decoded = base64.b64decode("".join(str(value).split()), validate=True).decode()
    except ValueError:
        decoded = ""
    if "-----BEGIN CERTIFICATE-----" not in decoded:
        raise ValueError("must be a PEM certificate encoded as base64 (base64 < ca.pem)")
    return decoded


def parse_mapping(value: Any) -> dict[Any, Any]:
    """Return a dict, from a mapping or from a JSON object."""
    try:
        parsed = Env.parse_value(value, json.loads) if isinstance(value, str) else value
    except ValueError:
        parsed = None
    if not isinstance(parsed, Mapping):
        raise ValueError("must be a dict, or a JSON object in the environment")
    return dict(parsed)


def parse_condition(value: Any) -> Q | None:
    """Return a `Q` object, or `None` for the text "none"."""
    if not (isinstance(value, Q) or parse_text(value).lower() == "none"):
        raise ValueError("must be a Q object, such as Q(deleted_at=None), or None")
    return value if isinstance(value, Q) else None


def parse_function(value: Any) -> Any:
    """Return a callable, which `value` is or names by its dotted path."""
    try:
        function = value if callable(value) else import_string(parse_text(value))
    except ImportError as error:
        raise ValueError(f"must be a dotted path that can be imported: {error}") from error
    if not callable(function):
        raise ValueError(f"must name something callable, and {value!r} is not")
    return function


def parse_optional_function(value: Any) -> Any:
    """Return a callable, or `None` for the text "none"."""
    return None if parse_text(value).lower() == "none" else parse_function(value)


def reject_signing(value: Any) -> str:
    """Reject any value, since consumers that require signatures would refuse our events."""
    raise ValueError("or STREAMING_SIGNING_KEY is set, but this app can't sign events")
