"""The fields of django-pydantic-field and django-phonenumber-field load as Python objects."""

from tests.contrib.together.books.models import Address, Contact
from tests.integration.mapping.conftest import track  # noqa: F401


def test_custom_fields_publish_stored_values(sent, track, settings):  # noqa: F811
    settings.PHONENUMBER_DEFAULT_FORMAT = "NATIONAL"
    track(Contact, "contact", fields={"phone": "phone", "address": "address"})
    contact = Contact.objects.create(phone="+12025550123", address=Address(city="Lima", floor=2))
    contact.save()
    contact.address.floor = 3
    contact.save()
    assert [(event.key, event.data["phone"], event.data["address"]) for event in sent.events] == [
        ("contact.created", "+12025550123", {"city": "Lima", "floor": 2}),
        ("contact.updated", "+12025550123", {"city": "Lima", "floor": 3}),
    ]
