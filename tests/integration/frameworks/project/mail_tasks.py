from celery import Task, shared_task

from errands import tool


@shared_task(name="send_email")
def send_email(address: str) -> str:
    return f"email sent to {address}"


@tool
@shared_task(name="send_reminder")
def send_reminder(address: str) -> None:
    """Send a reminder."""


class SendReport(Task):
    name = "send_report"
