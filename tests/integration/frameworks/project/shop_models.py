import django
from django.db import models
from django.db.models.expressions import RawSQL

django.setup()


class Database(models.Model):
    oid = models.IntegerField(primary_key=True)

    class Meta:
        app_label = "shop"
        db_table = "pg_database"


def select_backend_pid():
    return Database.objects.values_list(RawSQL("pg_backend_pid()", []), flat=True)
