"""A nested create, written as Django REST framework's guide writes it: with no `atomic()`."""

import time

from django.urls import path
from rest_framework import routers, serializers, viewsets

from testproject import urls
from testproject.ledger.models import Operation, Transaction
from tests.apps.urls import view


class OperationSerializer(serializers.ModelSerializer):
    class Meta:
        model = Operation
        fields = ["amount"]


class TransactionSerializer(serializers.ModelSerializer):
    operations = OperationSerializer(many=True)
    pause = serializers.FloatField(write_only=True, default=0)

    class Meta:
        model = Transaction
        fields = ["id", "status", "amount", "operations", "pause"]

    def create(self, validated_data):
        operations, pause = validated_data.pop("operations"), validated_data.pop("pause")
        row = Transaction.objects.create(**validated_data)
        for item in operations:
            if item["amount"] < 0:
                raise serializers.ValidationError("No funds.")
            Operation.objects.create(transaction=row, **item)
            time.sleep(pause if item is operations[0] else 0)
        return row


class Transactions(viewsets.ModelViewSet):
    queryset = Transaction.objects.all()
    serializer_class = TransactionSerializer


router = routers.SimpleRouter()
router.register("api/transactions", Transactions)
urlpatterns = [path("", view), *router.urls, *urls.urlpatterns]
