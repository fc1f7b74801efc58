"""A JSON API over the services. It has no authentication: add yours before you expose it."""

import json
from decimal import Decimal
from functools import wraps

from django import forms
from django.core.exceptions import ValidationError
from django.http import JsonResponse
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.http import require_POST

from testproject.ledger import services
from testproject.ledger.models import Transaction


class TransferForm(forms.Form):
    source = forms.CharField(max_length=100)
    destination = forms.CharField(max_length=100)
    amount = forms.DecimalField(min_value=Decimal("1e-8"), max_digits=22, decimal_places=8)
    asset_code = forms.CharField(max_length=10, required=False, empty_value="BRL")
    description = forms.CharField(max_length=256, required=False)


class PostingForm(TransferForm):
    fee = forms.DecimalField(min_value=0, max_digits=22, decimal_places=8, required=False)

    def clean_fee(self):
        return self.cleaned_data["fee"] or 0


class BalanceForm(forms.Form):
    asset_code = forms.CharField(max_length=10, required=False, empty_value="BRL")
    allow_sending = forms.TypedChoiceField(
        choices=[(True, "true"), (False, "false")], coerce=lambda value: value == "True"
    )


def wrap_json_endpoint(view):
    @csrf_exempt
    @require_POST
    @wraps(view)
    def handle_request(request, **arguments):
        try:
            return view(request, **arguments)
        except ValidationError as error:
            return JsonResponse({"errors": error.message_dict}, status=400)
        except Transaction.DoesNotExist:
            return JsonResponse({"error": "No such transaction."}, status=404)
        except services.Refused as error:
            return JsonResponse({"error": str(error)}, status=409)

    return handle_request


def parse_body(request, form_class):
    try:
        body = json.loads(request.body, parse_float=Decimal)
    except ValueError:
        body = None
    if not isinstance(body, dict):
        raise ValidationError({"body": "Send a JSON object."})
    form = form_class(body)
    if not form.is_valid():
        raise ValidationError(form.errors.as_data())
    return form.cleaned_data


def render_transaction(entry, status=200):
    return JsonResponse({"id": entry.id, "status": entry.status}, status=status)


@wrap_json_endpoint
def post(request):
    return render_transaction(services.post(**parse_body(request, PostingForm)), 201)


@wrap_json_endpoint
def hold(request):
    return render_transaction(services.hold(**parse_body(request, TransferForm)), 201)


@wrap_json_endpoint
def commit(request, pk):
    return render_transaction(services.commit(pk))


@wrap_json_endpoint
def cancel(request, pk):
    return render_transaction(services.cancel(pk))


@wrap_json_endpoint
def revert(request, pk):
    return render_transaction(services.revert(pk), 201)


@wrap_json_endpoint
def configure_balance(request, alias):
    balance = services.configure_balance(alias, **parse_body(request, BalanceForm))
    return JsonResponse({"id": balance.id, "allow_sending": balance.allow_sending})
