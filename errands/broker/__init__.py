"""Redis: notifications, and the connection that Celery uses."""
