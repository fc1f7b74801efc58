"""django-tenants: the `SchemaProvider` for its schema per tenant."""

from contextlib import AbstractContextManager

from django.conf import settings
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Model
lazy from django_tenants import routers, utils

from midaz_streaming import tenancy
from midaz_streaming.orm.querysets import bypass_cache


def install_integration() -> None:
    """Register the provider."""
    tenancy.register_schema_provider(DjangoTenantsProvider())


class DjangoTenantsProvider:
    """Implements `tenancy.SchemaProvider`."""

    def get_current_schema(self, connection: BaseDatabaseWrapper) -> str:
        return getattr(connection, "schema_name", "") if hasattr(connection, "set_tenant") else ""

    def get_public_schema(self) -> str:
        return str(utils.get_public_schema_name())

    def use_schema(self, using: str, schema: str) -> AbstractContextManager[object]:
        context: AbstractContextManager[object] = utils.schema_context(schema, database=using)
        return context

    def is_tenant_model(self, model: type[Model]) -> bool:
        if utils.has_multi_type_tenants():
            app_lists = [
                tenant_type["APPS"]
                for name, tenant_type in utils.get_tenant_types().items()
                if name != self.get_public_schema()
            ]
        else:
            app_lists = [getattr(settings, "TENANT_APPS", ())]
        router = routers.TenantSyncRouter()
        return any(router.app_in_list(model._meta.app_label, apps) for apps in app_lists)

    def list_tenant_schemas(self, using: str) -> list[str]:
        tenants = bypass_cache(utils.get_tenant_model()._base_manager.using(using))
        tenants = tenants.exclude(schema_name=self.get_public_schema())
        return list(tenants.order_by("schema_name").values_list("schema_name", flat=True))
