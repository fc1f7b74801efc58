"""`path("", include("midaz_streaming.urls"))` serves the manifest."""

from django.urls import path

from midaz_streaming import views

app_name = "midaz_streaming"
urlpatterns = [path("v1/streaming/manifest", views.manifest, name="manifest")]
