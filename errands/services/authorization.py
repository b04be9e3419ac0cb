"""The caller of a service: its API key, its permissions, and the runs that it can access."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, Concatenate, Literal, Self, TypedDict

from errands.domain.types import Role
from errands.errors import Forbidden, NotFound, Unauthorized
from errands.schemas.requests import RunFilter, WriteRequest
from errands.schemas.responses import Run
from errands.services.context import ServiceContext
from errands.store.keys import ApiKey
from errands.store.run_filters import Condition, match_filter, match_scope
from errands.store.snapshots import RunSnapshot

Permission = Literal["read", "submit", "cancel", "approve", "operate"]
_ROLE_PERMISSIONS: dict[Role, set[Permission]] = {
    "viewer": {"read"},
    "service": {"read", "submit", "cancel"},
    "approver": {"read", "approve"},
    "operator": {"read", "submit", "cancel", "approve", "operate"},
}
_service_permissions: dict[Callable[..., Any], Permission] = {}


class Attribution(TypedDict):
    """The fields of a `UserEvent` that identify the user."""

    by: str
    actor: str | None


@dataclass(frozen=True, slots=True)
class Caller:
    context: ServiceContext
    key: ApiKey
    key_digest: bytes

    @classmethod
    async def authenticate(cls, context: ServiceContext, key_digest: bytes) -> Self:
        if not (key := await context.find_key(key_digest)):
            raise Unauthorized("the key is unknown, or has been revoked")
        return cls(context, key, key_digest)

    async def reauthenticate(self) -> None:
        """For a long-lived request: raise Unauthorized if the key has been revoked since it began."""
        await self.authenticate(self.context, self.key_digest)

    def has_permission(self, permission: Permission) -> bool:
        return permission in _ROLE_PERMISSIONS[self.key.role]

    def check_permission(self, permission: Permission) -> None:
        if not self.has_permission(permission):
            roles = " or ".join(role for role, permissions in _ROLE_PERMISSIONS.items() if permission in permissions)
            raise Forbidden(f"this requires the role {roles}, and the key's role is {self.key.role}")

    def get_attribution(self, request: WriteRequest) -> Attribution:
        return {"by": self.key.name, "actor": request.actor}

    def can_access_agent(self, agent: str) -> bool:
        return not self.key.agents or agent in self.key.agents

    def can_access_run(self, run: Run | RunSnapshot) -> bool:
        return self.can_access_agent(run.agent) and self.key.tenant in (None, run.tenant)

    def build_conditions(self, run_filter: RunFilter | None = None) -> list[Condition]:
        """The runs that match `run_filter`, among those that the key can access."""
        return [*(match_filter(run_filter) if run_filter else ()), *match_scope(self.key.tenant, self.key.agents)]

    def check_run_access[R: (Run, RunSnapshot)](self, run_id: str, run: R | None) -> R:
        """A run outside the key's scope is indistinguishable from a missing one."""
        if not run or not self.can_access_run(run):
            raise NotFound(f"there is no run {run_id[:64]}")
        return run


type Service[**P, T] = Callable[Concatenate[Caller, P], T]


def requires[**P, T](permission: Permission) -> Callable[[Service[P, T]], Service[P, T]]:
    """Declare a service's permission, which is checked on every call. Routes read it with `get_permission`."""

    def decorate(service: Service[P, T]) -> Service[P, T]:
        @wraps(service)
        def call_service(caller: Caller, /, *args: P.args, **kwargs: P.kwargs) -> T:
            caller.check_permission(permission)
            return service(caller, *args, **kwargs)

        _service_permissions[call_service] = permission
        return call_service

    return decorate


def get_permission(service: Callable[..., Any]) -> Permission:
    return _service_permissions[service]


def normalize_run_id(run_id: str) -> str:
    try:
        return str(uuid.UUID(run_id))
    except ValueError:
        raise NotFound(f"there is no run {run_id[:64]}: a run's id is a whole UUID") from None
