"""State timestamps, unknown calls of cancelled runs, budget reservations, and fair dispatch."""

from pathlib import Path

from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    script = Path(__file__).with_suffix(".sql").read_text()
    op.get_bind().exec_driver_sql(f"DO $script$ BEGIN EXECUTE $sql${script}$sql$; END $script$")
