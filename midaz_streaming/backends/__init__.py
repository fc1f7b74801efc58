"""The backends, which send events. No backend uses the ORM."""

from functools import cache
from typing import Any

from django.core.exceptions import ImproperlyConfigured

from midaz_streaming.backends.base import Backend, Done, PartitionUnavailable, Refused
from midaz_streaming.conf import conf, parsers
from midaz_streaming.orm.callers import is_test_environment

__all__ = ["Backend", "Done", "PartitionUnavailable", "Refused", "get_backend_class", "uses_outbox"]

_BUILT_IN = {
    "kafka": f"{__name__}.kafka.KafkaBackend",
    "noop": f"{__name__}.local.NoopBackend",
    "console": f"{__name__}.local.ConsoleBackend",
    "memory": f"{__name__}.local.MemoryBackend",
}


def get_backend_class() -> type[Backend]:
    """Return the class that the settings select, or raise `ImproperlyConfigured`."""
    if is_test_environment() and not conf.backend_overrides:
        return _load_backend_class("STREAMING_TEST_BACKEND", conf.test_backend)
    return _load_backend_class("STREAMING_BACKEND", conf.backend)


def uses_outbox() -> bool:
    """Return whether new events are stored before they are sent."""
    return conf.outbox and get_backend_class().delivers


@cache
def _load_backend_class(setting: str, value: Any) -> type[Backend]:
    expected = f"{setting} must be {', '.join(_BUILT_IN)}, or the path of a Backend subclass"
    try:
        backend_class = parsers.parse_function(_BUILT_IN.get(str(value).lower(), value))
    except ValueError as error:
        raise ImproperlyConfigured(f"{expected}: {error.__cause__ or error}.") from None
    if not (isinstance(backend_class, type) and issubclass(backend_class, Backend)):
        raise ImproperlyConfigured(f"{expected}, not {value!r}.")
    return backend_class
