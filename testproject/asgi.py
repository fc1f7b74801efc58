import os

from django.core.asgi import get_asgi_application

from midaz_streaming.asgi import with_lifespan

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "testproject.settings")
application = with_lifespan(get_asgi_application())
