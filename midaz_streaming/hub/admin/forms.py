"""The forms that edit a subscription and start a catch-up."""

from difflib import get_close_matches
from typing import Any

from django import forms
from django.core.exceptions import ValidationError
from django.db import router
from django.utils import timezone
from django.utils.crypto import salted_hmac

from midaz_streaming.conf import conf
from midaz_streaming.hub.models import (
    MAX_PEM_LENGTH,
    Delivery,
    KnownTenant,
    Subscription,
    hash_text,
    normalize_patterns,
    unescape_text,
)
from midaz_streaming.hub.sinks.base import ENDPOINT_FIELDS
lazy from midaz_streaming.contract import catalog
lazy from midaz_streaming.hub import repository

EDITABLE_FIELDS = ("name", "event_types", "source", "sink", *ENDPOINT_FIELDS)
# Bounds the rows that are read to detect a misspelling.
_SAMPLE_SIZE = 10_000


class PatternsField(forms.CharField):
    """A list that is typed with commas or spaces, or pasted as JSON."""

    def prepare_value(self, value: Any) -> Any:
        return ", ".join(value) if isinstance(value, list) else value

    def to_python(self, value: Any) -> Any:
        separators = dict.fromkeys(map(ord, "[]\"' \n"), ",")
        return normalize_patterns(str(value or "").translate(separators))


class HeadersField(forms.CharField):
    """A dictionary that is typed as one `Name: value` on each line."""

    def prepare_value(self, value: Any) -> Any:
        if isinstance(value, dict):
            return "\n".join(f"{name}: {text}" for name, text in value.items())
        return value

    def to_python(self, value: Any) -> Any:
        headers = {}
        for number, line in enumerate(str(value or "").splitlines(), start=1):
            if not line.strip():
                continue
            name, separator, text = map(str.strip, line.partition(":"))
            if not separator:
                raise ValidationError(f"Line {number} must have the form Name: value.")
            if name in headers:
                raise ValidationError(f"Line {number} repeats the header {name}.")
            headers[name] = text
        return headers or None


class PemField(forms.CharField):
    """Optional PEM text."""

    def __init__(self, **options: Any) -> None:
        widget = forms.Textarea({"rows": 3, "class": "vLargeTextField", "spellcheck": "false"})
        super().__init__(required=False, max_length=MAX_PEM_LENGTH, widget=widget, **options)


class SubscriptionForm(forms.ModelForm):  # type: ignore[type-arg]
    """Asks about probable mistakes, and refuses to overwrite another person's change."""

    event_types = PatternsField(
        help_text="Keys or patterns, such as transaction.posted, transaction.*",
        widget=forms.TextInput({"class": "vTextField"}),
    )
    headers = HeadersField(
        required=False,
        help_text="One on each line, such as Authorization: Bearer 1234",
        widget=forms.Textarea({"rows": 3, "class": "vLargeTextField"}),
    )
    client_certificate = PemField(help_text="In PEM format, followed by any intermediates.")
    client_key = PemField(help_text="In PEM format. It is never shown, and blank keeps it.")
    ca_certificate = PemField(
        label="CA certificate", help_text="For a server whose certificate is from a private CA."
    )
    # Visible once there is a question.
    keep_unknown = forms.BooleanField(
        label="Save it as typed", required=False, widget=forms.HiddenInput
    )
    version = forms.CharField(required=False, widget=forms.HiddenInput)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._using = router.db_for_write(Subscription)
        self.initial.pop("client_key", None)
        if self.instance.pk and self.instance.is_decrypted:
            self.initial["version"] = _compute_version(self.instance)

    def clean_client_key(self) -> str:
        """Keep the stored key while there is a certificate."""
        key: str = self.cleaned_data["client_key"]
        if not key and self.cleaned_data.get("client_certificate"):
            return str(self.instance.client_key)
        return key

    def full_clean(self) -> None:
        super().full_clean()
        if not self.is_bound:
            return
        if self.instance.pk and self._has_conflict():
            self.add_error(
                None,
                "Someone else changed this subscription after you opened this page, so nothing "
                "was saved. Open the page again to see their change, and then make yours.",
            )
        elif not self.errors and (questions := self._list_questions()):
            self.fields["keep_unknown"].widget = forms.CheckboxInput()
            if not self.cleaned_data["keep_unknown"]:
                advice = "Correct it, or tick “Save it as typed” below."
                for field_name, question in questions:
                    self.add_error(field_name, f"{question} {advice}")

    def _has_conflict(self) -> bool:
        # The admin's transaction keeps this lock until the form has been saved.
        with repository.lock_subscriptions(self._using, [self.instance.pk]):
            stored = Subscription.objects.using(self._using).filter(pk=self.instance.pk).first()
        loaded_version = self.cleaned_data.get("version") or self.initial["version"]
        return stored is None or _compute_version(stored) != loaded_version

    def _list_questions(self) -> list[tuple[str | None, str]]:
        """Return (field name, text) for each new value that is probably a mistake."""
        subscription = self.instance
        latest = Delivery.objects.using(self._using).order_by("-id")
        recent = list(latest.values_list("event_key", "source")[:_SAMPLE_SIZE])
        old_patterns = self.initial.get("event_types") or ()
        new_patterns = [
            pattern for pattern in subscription.event_types if pattern not in old_patterns
        ]
        questions: list[tuple[str | None, str]] = [
            ("event_types", question)
            for question in _question_patterns(new_patterns, {key for key, _ in recent})
        ]
        sources = {conf.source, *conf.consumer_apps, *(source for _, source in recent)}
        if "source" in self.changed_data and subscription.source not in {"", *sources}:
            [nearest] = get_close_matches(subscription.source, sources, n=1, cutoff=0)
            question = f"No known source is {subscription.source}. The nearest is {nearest}."
            questions.append(("source", question))
        if not subscription.pk and (similar := self._find_similar_tenant(subscription.tenant_id)):
            question = f"No known tenant is {subscription.tenant_id}. The nearest is {similar}."
            questions.append(("tenant_id", question))
        if duplicate := self._find_duplicate():
            questions.append((None, f"{duplicate} is the same, so each event would arrive twice."))
        return questions

    def _find_similar_tenant(self, tenant_id: str) -> str:
        """Return a known tenant that resembles `tenant_id`, unless that is known itself."""
        read_tenants = KnownTenant.objects.using(self._using)
        if read_tenants.filter(id=hash_text(tenant_id)).exists():
            return ""
        subscribed = Subscription.objects.using(self._using).values_list("tenant_id", flat=True)
        tenants = set(subscribed)
        tenants.update(map(unescape_text, read_tenants.values_list("tenant_id", flat=True)))
        if tenant_id in tenants:
            return ""
        by_folded_id = {tenant.casefold(): tenant for tenant in tenants}
        matches = get_close_matches(tenant_id.casefold(), by_folded_id, n=1, cutoff=0.75)
        return by_folded_id[matches[0]] if matches else ""

    def _find_duplicate(self) -> Subscription | None:
        subscription = self.instance
        others = Subscription.objects.using(self._using).filter(tenant_id=subscription.tenant_id)
        identity = _get_identity(subscription)
        duplicates = [row for row in others if row.is_decrypted and _get_identity(row) == identity]
        # The stored row is among them if this edit leaves the identity unchanged.
        if duplicates and subscription not in duplicates:
            return duplicates[0]
        return None


class CatchUpForm(forms.Form):
    """The start time of a catch-up."""

    since = forms.DateTimeField(widget=forms.DateTimeInput({"type": "datetime-local"}))

    def clean_since(self) -> Any:
        """Refuse a time in the future."""
        since = self.cleaned_data["since"]
        if since > timezone.now():
            raise ValidationError("This time is in the future.")
        return since


def _compute_version(subscription: Subscription) -> str:
    values = [getattr(subscription, name) for name in EDITABLE_FIELDS]
    return salted_hmac(__name__, repr(values), algorithm="sha256").hexdigest()


def _get_identity(subscription: Subscription) -> tuple[object, ...]:
    patterns = frozenset(normalize_patterns(subscription.event_types))
    return (
        subscription.tenant_id,
        subscription.source,
        subscription.sink,
        subscription.endpoint,
        patterns,
    )


def _question_patterns(patterns: list[str], recent_keys: set[str]) -> list[str]:
    """Describe each pattern that matches no key of the catalog or of recent deliveries."""
    declared_keys = {event_type.event_key for event_type in catalog.catalog.values()}
    keys = {key.lower() for key in recent_keys | declared_keys}
    suggestions = sorted(keys | {f"{key.partition('.')[0]}.*" for key in keys})
    return [
        f"No known event matches {pattern}. "
        f"The nearest is {get_close_matches(pattern, suggestions, n=1, cutoff=0)[0]}."
        for pattern in patterns
        if not any(catalog.matches_patterns(key, [pattern]) for key in keys)
    ]
