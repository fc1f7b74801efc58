"""Dramatiq: each call of an actor is a unit of work."""

from functools import cache

from dramatiq import Actor

from midaz_streaming.capture.unit_of_work import run_task
from midaz_streaming.orm.patches import wrap_method


@cache
def install_integration() -> None:
    """Wrap actors. A middleware would miss a broker that is created after `django.setup()`."""
    wrap_method(Actor, "__call__", run_task)
