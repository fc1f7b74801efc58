"""The base class of the exceptions that this package defines."""


class StreamingError(Exception):
    """Base class of every exception that midaz_streaming defines."""
