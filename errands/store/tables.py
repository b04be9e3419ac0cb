"""The columns that queries use. The migrations explain them, and own the constraints and indexes."""

from typing import Any, get_args

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    DateTime,
    Double,
    Integer,
    LargeBinary,
    MetaData,
    SmallInteger,
    Table,
    Text,
    Uuid,
)
from sqlalchemy.dialects.postgresql import ARRAY, ENUM, JSONB

from errands.domain.types import Priority, State, StepKind

REVISION = 2
metadata = MetaData(schema="errands")
Id = Uuid(as_uuid=False)
Time = DateTime(timezone=True)


def _define_table(name: str, /, **types: Any) -> Table:
    return Table(name, metadata, *(Column(column, type) for column, type in types.items()))


def _define_enum(name: str, values: Any) -> ENUM:
    return ENUM(*get_args(values), name=name, schema="errands")


compatibility = _define_table("compatibility", oldest_code=Integer)
runs = _define_table(
    "runs",
    id=Id,
    agent=Text,
    tenant=Text,
    priority=_define_enum("priority", Priority),
    rank=SmallInteger,
    state=_define_enum("state", State),
    reason=Text,
    detail=Text,
    holder=Text,
    cancel=JSONB,
    seq=Integer,
    hash=LargeBinary,
    seal=LargeBinary,
    turns=Integer,
    model=Text,
    limits=JSONB,
    input_tokens=BigInteger,
    output_tokens=BigInteger,
    cache_read_tokens=BigInteger,
    cache_write_tokens=BigInteger,
    cost_usd=Double,
    pending=ARRAY(Integer),
    answer_seq=Integer,
    metadata=JSONB,
    webhook=Text,
    idempotency_key=Text,
    fingerprint=LargeBinary,
    redacted=Boolean,
    created_at=Time,
    due_at=Time,
    offered_at=Time,
    finished_at=Time,
    inserted_at=Time,
    state_entered_at=Time,
    is_deferred=Boolean,
    min_event_types=SmallInteger,
    reserved_usd=Double,
)
steps = _define_table(
    "steps",
    run_id=Id,
    at=Time,
    seq=Integer,
    turn=Integer,
    kind=_define_enum("kind", StepKind),
    is_error=Boolean,
    tool_use_id=Text,
    tool=Text,
    salt=LargeBinary,
    digest=LargeBinary,
    hash=LargeBinary,
    body=Text,
)
versions = _define_table("versions", digest=Text, body=Text)
workers = _define_table(
    "workers", id=Text, agents=ARRAY(Text), slots=Integer, started_at=Time, unbroken_since=Time, expires_at=Time
)
pauses = _define_table("pauses", agent=Text, cause=Text, detail=Text, since=Time, probed_at=Time)
interventions = _define_table("interventions", at=Time, action=Text, subject=Text, key=Text, actor=Text, note=Text)
activity = _define_table(
    "activity",
    hour=Time,
    agent=Text,
    shard=Integer,
    cost_usd=Double,
    succeeded=Integer,
    dead=Integer,
    cancelled=Integer,
)
deliveries = _define_table(
    "deliveries", id=Id, run_id=Id, webhook=Text, run=JSONB, attempts=Integer, error=Text, created_at=Time, due_at=Time
)
keys = _define_table(
    "keys", name=Text, digest=LargeBinary, role=Text, tenant=Text, agents=ARRAY(Text), created_at=Time, revoked_at=Time
)
