import pytest
from django.db.models import QuerySet

from midaz_streaming.orm import patches
from midaz_streaming.orm.patches import Dependency, UnlistedPatchError, wrap_method


def test_installed_django_meets_every_dependency():
    assert patches.find_incompatibilities.__wrapped__() == []


def test_each_kind_of_incompatibility_is_named(monkeypatch):
    dependencies = [
        Dependency(QuerySet, "removed_method"),
        Dependency(QuerySet, "_insert", "fields objs", "removed_name"),
    ]
    monkeypatch.setattr(patches, "DEPENDENCIES", dependencies)
    assert patches.find_incompatibilities.__wrapped__() == [
        "QuerySet.removed_method no longer exists",
        "QuerySet._insert no longer takes fields, objs",
        "QuerySet._insert no longer uses removed_name",
    ]


def test_unlisted_method_of_django_is_not_patched():
    class CustomQuerySet(QuerySet):
        pass

    with pytest.raises(UnlistedPatchError, match=r"CustomQuerySet\.count"):
        wrap_method(CustomQuerySet, "count", lambda original, queryset: 0)
    assert CustomQuerySet.count is QuerySet.count


def test_method_of_another_package_is_wrapped_without_an_entry():
    class Worker:
        def run_job(self, number):
            return number

    wrap_method(Worker, "run_job", lambda original, worker, number: original(worker, number) + 1)
    assert Worker().run_job(1) == 2
