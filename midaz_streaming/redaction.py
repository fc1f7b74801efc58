"""Makes untrusted text safe to store, log or print."""

import re

from midaz_streaming.conf import conf

_CREDENTIALS = re.compile(
    r"(?<=://)[^/\s:@]{0,256}:[^/\s]{1,256}(?=@)"
    r"|((?:password|passwd|pwd|secret|token|api[_-]?key)[\"']?\s{0,3}[=:]\s{0,3}|bearer\s|basic\s)"
    r"(?:\"[^\"]*\"|'[^']*'|\S+)",
    re.IGNORECASE,
)


def escape_unprintable(text: object) -> str:
    """Escape the characters of `text` that a terminal or a log would not display literally."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def describe_error(error: BaseException) -> str:
    """Return the class and the message of `error`, without credentials."""
    return redact_credentials(f"{type(error).__name__}: {error}")


def redact_credentials(message: str) -> str:
    """Return at most 4,096 printable bytes of `message`, without its credentials."""
    message = message[:16_384]
    if conf.sasl_password:
        message = message.replace(conf.sasl_password, "***")
    message = _CREDENTIALS.sub(lambda match: f"{match[1] or ''}***", message)
    return escape_unprintable(message).encode()[:4096].decode(errors="ignore")
