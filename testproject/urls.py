from django.apps import apps
from django.contrib import admin
from django.urls import include, path

from midaz_streaming.views import health
from testproject.ledger import views

urlpatterns = [
    path("admin/", admin.site.urls),
    path("health/streaming", health),
    path("transactions", views.post),
    path("transactions/hold", views.hold),
    path("transactions/<uuid:pk>/commit", views.commit),
    path("transactions/<uuid:pk>/cancel", views.cancel),
    path("transactions/<uuid:pk>/revert", views.revert),
    path("balances/<str:alias>", views.configure_balance),
    path("", include("midaz_streaming.urls")),
]
if apps.is_installed("midaz_streaming.hub"):
    urlpatterns.append(path("", include("midaz_streaming.hub.urls")))
