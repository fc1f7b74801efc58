"""huey: each task is a unit of work."""

from functools import cache

from huey import Huey

from midaz_streaming.capture.unit_of_work import run_task
from midaz_streaming.orm.patches import wrap_method


@cache
def install_integration() -> None:
    """Wrap the method through which every `Huey` instance runs its tasks."""
    wrap_method(Huey, "execute", run_task)
