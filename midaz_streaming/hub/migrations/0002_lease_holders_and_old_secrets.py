from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("midaz_streaming_hub", "0001_initial"),
    ]

    operations = [
        migrations.AddField(
            model_name="delivery",
            name="holder",
            field=models.BigIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="delivery",
            name="subject",
            field=models.TextField(db_default=""),
        ),
        migrations.AddField(
            model_name="subscription",
            name="disabled_reason",
            field=models.CharField(
                choices=[
                    ("gone", "its endpoint answered 410 Gone"),
                    ("failing", "it failed for 120 hours"),
                ],
                db_default="",
                default="",
                editable=False,
                max_length=16,
            ),
        ),
        migrations.AddField(
            model_name="subscription",
            name="earlier_secrets",
            field=models.JSONField(editable=False, null=True),
        ),
    ]
