"""A user's Celery app, with signal handlers that record each call in the file SIGNAL_LOG."""

import os

from celery import Celery, signals

app = Celery("mail", broker=os.environ["MAIL_BROKER_URL"], backend=os.environ["MAIL_BROKER_URL"])
app.conf.update(task_inherit_parent_priority=True, broker_pool_limit=37)


@app.task(name="send_invoice")
def send_invoice(address: str) -> str:
    return f"invoice sent to {address}"


def record_signal(signal, **_):
    with open(os.environ["SIGNAL_LOG"], "a") as file:
        print(signal.name, file=file)


for name in signals.__all__:
    if name != "task_sent":  # Deprecated.
        getattr(signals, name).connect(record_signal)
