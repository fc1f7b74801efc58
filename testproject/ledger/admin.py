"""The ledger's admin. Amounts and statuses change only through the services."""

import json
import re
from collections import Counter
from decimal import Decimal
from uuid import uuid4

from django import forms
from django.contrib import admin, messages
from django.db import IntegrityError
from django.http import HttpResponseRedirect
from django.shortcuts import redirect

from testproject.ledger import services
from testproject.ledger.models import Account, Balance, Holder, Operation, Position, Transaction


class NewTransactionForm(forms.ModelForm):
    sender = forms.CharField(max_length=100, help_text="An account's alias, such as @ana.")
    recipient = forms.CharField(max_length=100)
    amount = forms.DecimalField(min_value=Decimal("1e-8"), max_digits=22, decimal_places=8)
    hold = forms.BooleanField(required=False, help_text="Keep it pending until it is committed.")
    # An idempotency key: a second submission of this form violates the primary key.
    new_id = forms.UUIDField(initial=uuid4, widget=forms.HiddenInput)

    class Meta:
        fields = ["sender", "recipient", "amount", "asset_code", "description", "hold", "new_id"]


class MetadataField(forms.JSONField):
    """A JSON object that every database can store. Left empty, it is `{}`."""

    def clean(self, value):
        metadata = super().clean(value) or {}
        try:
            text = json.dumps(metadata, allow_nan=False, ensure_ascii=False).encode()
        except ValueError:
            text = b""
        if not text.startswith(b"{") or re.search(rb"(?<!\\)(\\\\)*\\u0000", text):
            raise forms.ValidationError('Enter a JSON object of plain values, like {"order": 7}.')
        return metadata

    def prepare_value(self, value):
        # An invalid value may contain a lone surrogate, which UTF-8 can't encode.
        return super().prepare_value(value).encode(errors="backslashreplace").decode()


class TransactionForm(forms.ModelForm):
    metadata = MetadataField(required=False)

    class Meta:
        fields = ["description", "metadata"]


class ReadOnlyMixin:
    def has_add_permission(self, request, obj=None):
        return False

    def has_change_permission(self, request, obj=None):
        return False

    def has_delete_permission(self, request, obj=None):
        return False


class ChangedFieldsAdmin(admin.ModelAdmin):
    """Saves only the fields that the user edited, so that a stale form reverts no other change."""

    def get_form(self, request, obj=None, **kwargs):
        form_class = super().get_form(request, obj, **kwargs)
        if obj is not None:
            for field in form_class.base_fields.values():
                field.show_hidden_initial = True
        return form_class

    def save_model(self, request, obj, form, change):
        obj.save(update_fields=[*form.changed_data, "updated_at"] if change else None)


class OperationInline(ReadOnlyMixin, admin.TabularInline):
    model = Operation
    fields = ["type", "account_alias", "amount", "asset_code"]


def define_action(verb, status):
    """Return a decorator for an action on the list and on a transaction's page."""
    return admin.action(
        description=f"{verb} this transaction",
        description_plural=f"{verb} selected {status} transactions",
        permissions=["change"],
        location=[admin.ActionLocation.CHANGE_LIST, admin.ActionLocation.CHANGE_FORM],
    )


@admin.register(Transaction)
class TransactionAdmin(ChangedFieldsAdmin):
    list_display = ["id", "status", "amount", "asset_code", "description", "created_at"]
    list_filter = ["status"]
    search_fields = ["id__exact", "description", "operations__account_alias__exact"]
    search_help_text = "A transaction's id, an account's alias, or words of the description."
    actions = ["commit", "cancel", "revert"]

    def has_delete_permission(self, request, obj=None):
        return False

    def get_form(self, request, obj=None, **kwargs):
        form = TransactionForm if obj else NewTransactionForm
        return super().get_form(request, obj, **kwargs | {"form": form})

    def get_fields(self, request, obj=None):
        if obj is None:
            return NewTransactionForm.Meta.fields
        return [*self.get_readonly_fields(request, obj), *TransactionForm.Meta.fields]

    def get_readonly_fields(self, request, obj=None):
        if obj is None:
            return []
        return [
            "id",
            "status",
            "amount",
            "asset_code",
            "source",
            "destination",
            "parent_transaction",
        ]

    def get_inlines(self, request, obj):
        return [OperationInline] if obj else []

    def add_view(self, request, *args, **kwargs):
        try:
            return super().add_view(request, *args, **kwargs)
        except services.Refused as error:
            self.message_user(request, f"Nothing was added. {error}", messages.ERROR)
            return HttpResponseRedirect(request.get_full_path())
        except IntegrityError:
            entry = self.get_object(request, request.POST["new_id"])
            if entry is None:
                raise
            self.message_user(request, "This form was already saved, as this transaction.")
            return redirect("admin:ledger_transaction_change", entry.pk)

    def save_form(self, request, form, change):
        if change:
            return super().save_form(request, form, change)
        form.save(commit=False)  # Defines form.save_m2m(), which the admin calls.
        values = dict(form.cleaned_data)
        values["id"] = values.pop("new_id")
        service = services.hold if values.pop("hold") else services.post
        return service(values.pop("sender"), values.pop("recipient"), **values)

    def save_model(self, request, obj, form, change):
        if change:  # The service has stored a new transaction already.
            super().save_model(request, obj, form, change)

    @define_action("Commit", "pending")
    def commit(self, request, queryset):
        self._run_service(request, queryset, services.commit, "Committed")

    @define_action("Cancel", "pending")
    def cancel(self, request, queryset):
        self._run_service(request, queryset, services.cancel, "Canceled")

    @define_action("Revert", "approved")
    def revert(self, request, queryset):
        self._run_service(request, queryset, services.revert, "Reverted")

    def _run_service(self, request, queryset, service, past_tense):
        success_count, refusals = 0, Counter()
        for entry in queryset:
            try:
                service(entry.pk)
            except services.Refused as error:
                refusals[str(error)] += 1
            else:
                self.log_change(request, entry, f"{past_tense}.")
                success_count += 1
        if success_count:
            self.message_user(request, f"{past_tense} {success_count}.", messages.SUCCESS)
        for reason, count in refusals.items():
            self.message_user(request, f"Skipped {count}. {reason}", messages.WARNING)


@admin.register(Balance)
class BalanceAdmin(ChangedFieldsAdmin):
    list_display = readonly_fields = ["alias", "asset_code", "available", "on_hold"]
    fields = [*readonly_fields, "allow_sending"]
    has_add_permission = has_delete_permission = ReadOnlyMixin.has_add_permission

    def save_model(self, request, obj, form, change):
        if form.has_changed():
            services.configure_balance(obj.alias, obj.asset_code, allow_sending=obj.allow_sending)


@admin.register(Position)
class PositionAdmin(ReadOnlyMixin, admin.ModelAdmin):
    list_display = ["alias", "asset_code", "total"]


admin.site.register(Holder, ChangedFieldsAdmin, list_display=["name", "type", "archived"])
admin.site.register(
    Account, ChangedFieldsAdmin, list_display=["name", "alias", "holder", "blocked"]
)
