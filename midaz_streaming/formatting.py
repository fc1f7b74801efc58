"""Formats counts and durations for messages."""

_UNITS = (("day", 86_400), ("hour", 3600), ("minute", 60))


def format_count(count: int, noun: str) -> str:
    """Return `count` with the singular or the plural of `noun`, such as "2 deliveries"."""
    plural = noun.removesuffix("y") + "ies" if noun.endswith("ry") else noun + "s"
    return f"{count:,} {noun if count == 1 else plural}"


def format_duration(seconds: float) -> str:
    """Return `seconds` rounded to a unit that suits its size, such as "3 hours"."""
    for unit, unit_seconds in _UNITS:
        if seconds >= 2 * unit_seconds:
            return format_count(round(seconds / unit_seconds), unit)
    return format_count(max(1, round(seconds)), "second")
