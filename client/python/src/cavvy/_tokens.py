"""The tokens of remote clients. Only the daemon's owner and admin tokens can manage them."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from typing import Literal

from typing_extensions import Unpack

from cavvy._connection import Connection, Where
from cavvy._events import word
from cavvy._threads import awaitable
from cavvy.errors import InvalidRequest
from cavvy.v1 import remote_pb2

Role = Literal["view", "full", "admin"]

ROLES = {
    None: remote_pb2.TOKEN_ROLE_UNSPECIFIED,
    "view": remote_pb2.TOKEN_ROLE_VIEW,
    "full": remote_pb2.TOKEN_ROLE_FULL,
    "admin": remote_pb2.TOKEN_ROLE_ADMIN,
}


@dataclass(frozen=True)
class TokenInfo:
    """A token, without its secret."""

    name: str
    role: str
    """`view`, `full` or `admin`."""
    created: datetime
    expires: datetime | None
    daily_budget: float | None = None
    """In US dollars."""


def create_token(
    name: str,
    *,
    role: Role = "full",
    expires: timedelta | None = None,
    daily_budget: float | None = None,
    **where: Unpack[Where],
) -> str:
    """Makes a token and returns its secret, which cannot be had again."""
    request = remote_pb2.CreateTokenRequest(name=name, daily_budget=daily_budget)
    return _issue(request, role, expires, where)


def renew_token(
    name: str,
    *,
    role: Role | None = None,
    expires: timedelta | None = None,
    daily_budget: float | None = None,
    **where: Unpack[Where],
) -> str:
    """Replaces a token's secret and lifetime. It keeps its sessions, role and budget by default."""
    request = remote_pb2.CreateTokenRequest(name=name, renew=True, daily_budget=daily_budget)
    return _issue(request, role, expires, where)


def set_token_budget(name: str, daily_budget: float | None, **where: Unpack[Where]) -> None:
    """Changes a token's daily budget, or with `None` takes it away. Its secret stays."""
    request = remote_pb2.SetTokenBudgetRequest(name=name, daily_budget=daily_budget)
    Connection(where).call("SetTokenBudget", request, remote_pb2.Token)


def revoke_token(name: str, **where: Unpack[Where]) -> None:
    """Ends a token and its open calls. A later token with its name does not get its sessions."""
    request = remote_pb2.RevokeTokenRequest(name=name)
    Connection(where).call("RevokeToken", request, remote_pb2.RevokeTokenResponse)


def tokens(**where: Unpack[Where]) -> list[TokenInfo]:
    """All tokens, the oldest first."""
    request = remote_pb2.ListTokensRequest()
    return [
        TokenInfo(
            name=token.name,
            role=word(remote_pb2.TokenRole, token.role, "TOKEN_ROLE_", "unknown"),
            created=token.created.ToDatetime(timezone.utc),
            expires=token.expires.ToDatetime(timezone.utc) if token.HasField("expires") else None,
            daily_budget=token.daily_budget if token.HasField("daily_budget") else None,
        )
        for token in Connection(where)
        .call("ListTokens", request, remote_pb2.ListTokensResponse)
        .tokens
    ]


acreate_token = awaitable(create_token)
arenew_token = awaitable(renew_token)
arevoke_token = awaitable(revoke_token)
aset_token_budget = awaitable(set_token_budget)
atokens = awaitable(tokens)


def _issue(
    request: remote_pb2.CreateTokenRequest,
    role: Role | None,
    expires: timedelta | None,
    where: Where,
) -> str:
    if role not in ROLES:
        raise InvalidRequest(f"role= must be view, full or admin, and is {role!r}")
    request.role = ROLES[role]
    if expires is not None:
        request.lifetime.FromTimedelta(expires)
    created = Connection(where).call("CreateToken", request, remote_pb2.CreateTokenResponse)
    # An earlier release ignores the field. The secret is withheld, so no one can use the token.
    if request.HasField("daily_budget") and not created.token.HasField("daily_budget"):
        raise InvalidRequest("the server is too old for budgets; upgrade it, and renew the token")
    return created.secret
