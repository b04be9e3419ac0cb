import json
import os
from urllib.parse import urlsplit

url = urlsplit(os.environ["ERRANDS_DATABASE_URL"])
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "HOST": url.hostname,
        "PORT": url.port,
        "USER": url.username,
        "PASSWORD": url.password,
        "NAME": url.path.removeprefix("/"),
        "CONN_MAX_AGE": json.loads(os.environ.get("CONN_MAX_AGE", "0")),
        "OPTIONS": {"application_name": "shop"},
    }
}
