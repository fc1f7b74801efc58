"""Integrations with other packages. Each module has an idempotent `install_integration()`."""

from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec

# Each maps the import name of a third-party package to its module in this one.
# These apply even while streaming is disabled, as in a project that only consumes.
GENERAL_INTEGRATIONS = frozendict(
    cachalot="cachalot", cacheops="cacheops", django_tenants="tenants", sentry_sdk="sentry"
)
CAPTURE_INTEGRATIONS = frozendict(
    {
        "celery": "celery",
        "django.tasks": "django_tasks",
        "django_read_only": "read_only",
        "dramatiq": "dramatiq",
        "huey": "huey",
        "rq": "rq",
    }
)


def install_integrations(integrations: Mapping[str, str]) -> None:
    """Install each of `integrations` whose package can be imported.

    `sys.modules` is not enough, because a worker may import its package after `django.setup()`.
    """
    for package, module in integrations.items():
        if find_spec(package):
            import_module(f"{__name__}.{module}").install_integration()
