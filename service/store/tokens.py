"""Bearer tokens. Only their hashes are stored."""

import hashlib
import secrets
from collections.abc import Collection
from datetime import datetime
from math import inf
from typing import NamedTuple, get_args

from sqlalchemy import Connection, bindparam, exists, or_, select
from sqlalchemy.orm import Session

from gemmsmith.service.errors import NotFound
from gemmsmith.service.schemas import MAX_PRIORITY, Scope
from gemmsmith.service.store.tables import TokenRow, now
from gemmsmith.tuner.errors import InvalidInput

SCOPES: tuple[Scope, ...] = get_args(Scope)  # each includes those before it
MAX_NAME_LENGTH = 100

_ANY = select(exists().select_from(TokenRow))
_LIVE = select(TokenRow.sha256, TokenRow.name, TokenRow.scope, TokenRow.max_priority, TokenRow.gpu_hours).where(
    TokenRow.sha256.in_(bindparam("hashes", expanding=True)),
    TokenRow.revoked_at.is_(None),
    or_(TokenRow.expires_at.is_(None), TokenRow.expires_at > bindparam("now")),
)


class Caller(NamedTuple):
    name: str
    scope: Scope
    max_priority: int = MAX_PRIORITY
    gpu_hours: float | None = None  # in a day

    def may(self, scope: Scope) -> bool:
        return SCOPES.index(self.scope) >= SCOPES.index(scope)


def create(session: Session, name: str, scope: Scope, expires_at: datetime | None = None) -> str:
    """Returns the secret, which cannot be read again."""
    if not (name.strip() and name.isprintable() and len(name) <= MAX_NAME_LENGTH):
        raise InvalidInput("name", f"should be printable text of 1 to {MAX_NAME_LENGTH} characters")
    if session.get(TokenRow, name):
        raise InvalidInput("name", f"{name!r} is taken, and a name is never reused; choose another")
    secret = f"gms_{secrets.token_urlsafe(32)}"
    session.add(TokenRow(name=name, sha256=_hash(secret), scope=scope, expires_at=expires_at))
    return secret


def limit(session: Session, name: str, max_priority: int | None = None, gpu_hours: float | None = None) -> None:
    """Changes the limits that are given. Infinite hours are no limit."""
    row = _row_of(session, name)
    if max_priority is not None:
        row.max_priority = max_priority
    if gpu_hours is not None:
        if not gpu_hours >= 0:  # which NaN is not
            raise InvalidInput("--gpu-hours", "should be 0 or more, or inf for no limit")
        row.gpu_hours = None if gpu_hours == inf else gpu_hours


def revoke(session: Session, name: str) -> None:
    """The row stays, so that revoking the last token does not open the server."""
    row = _row_of(session, name)
    row.revoked_at = row.revoked_at or now()


def listing(session: Session) -> list[dict[str, object]]:
    def shown(time: datetime | None) -> str | None:
        return time.isoformat(timespec="seconds") if time else None

    return [
        {name: getattr(row, name) for name in ("name", "scope", "max_priority", "gpu_hours")}
        | {name: shown(getattr(row, name)) for name in ("created_at", "expires_at", "revoked_at")}
        for row in session.scalars(select(TokenRow).order_by(TokenRow.created_at))
    ]


def ever_made(connection: Connection) -> bool:
    return bool(connection.scalar(_ANY))


def callers(connection: Connection, offered: Collection[str]) -> dict[str, Caller]:
    """By secret, for those that are valid."""
    by_hash = {_hash(secret): secret for secret in offered if secret}
    rows = connection.execute(_LIVE, {"hashes": list(by_hash), "now": now()}) if by_hash else ()
    return {by_hash[row.sha256]: Caller(row.name, row.scope, row.max_priority, row.gpu_hours) for row in rows}


def _row_of(session: Session, name: str) -> TokenRow:
    if not (name.isprintable() and (row := session.get(TokenRow, name))):
        raise NotFound(f"no token is named {name!r}")
    return row


def _hash(secret: str) -> str:
    """256 random bits need no salt and no slow hash."""
    return hashlib.sha256(secret.encode(errors="backslashreplace")).hexdigest()
