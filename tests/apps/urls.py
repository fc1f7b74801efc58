"""Views that call the function that the test passes in the request."""

from django.http import HttpResponse
from django.urls import path

JOB = "tests.job"


def view(request):
    request.META[JOB]()
    return HttpResponse()


async def async_view(request):
    await request.scope[JOB]()
    return HttpResponse()


urlpatterns = [path("", view), path("async", async_view)]
