"""The customers' API. It is off until a project includes these URLs."""

from midaz_streaming.hub.api import build_urlpatterns

urlpatterns = build_urlpatterns()
