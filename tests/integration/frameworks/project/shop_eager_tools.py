from shop_models import Database


def count_databases() -> int:
    """Count the databases."""
    return Database.objects.count()
