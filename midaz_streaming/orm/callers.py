"""Detects which part of Django is running, where only the call stack or a global shows it."""

import sys
from traceback import walk_stack


def is_loading_fixtures() -> bool:
    """Return whether the caller runs under `loaddata`, a migration or `serialized_rollback`."""
    return _is_called_from(
        "django.core.management.commands.loaddata",
        "django.db.migrations.migration",
        "django.db.backends.base.creation",
    )


def is_under_management_command() -> bool:
    """Return whether the caller runs under `manage.py` or `call_command()`."""
    return _is_called_from("django.core.management")


def is_test_environment() -> bool:
    """Return whether Django's runner or pytest-django has called `setup_test_environment()`.

    `mail.outbox` does not show it, because the locmem backend creates that list in any process.
    """
    test_utils = sys.modules.get("django.test.utils")
    return hasattr(getattr(test_utils, "_TestState", None), "saved_data")


def _is_called_from(*module_names: str) -> bool:
    return any(frame.f_globals.get("__name__") in module_names for frame, _ in walk_stack(None))
