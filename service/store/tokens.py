"""Bearer tokens. Only their hashes are stored."""

import hashlib
import secrets
from collections.abc import Collection
from typing import NamedTuple, get_args

from sqlalchemy import Connection, bindparam, exists, select
from sqlalchemy.orm import Session

from gemmsmith.service.errors import NotFound
from gemmsmith.service.schemas import Scope
from gemmsmith.service.store.tables import TokenRow, now
from gemmsmith.tuner.errors import InvalidInput

SCOPES: tuple[Scope, ...] = get_args(Scope)  # each includes those before it
MAX_NAME_LENGTH = 100

_ANY = select(exists().select_from(TokenRow))
_LIVE = select(TokenRow.sha256, TokenRow.name, TokenRow.scope).where(
    TokenRow.sha256.in_(bindparam("hashes", expanding=True)), TokenRow.revoked_at.is_(None)
)


class Caller(NamedTuple):
    name: str
    scope: Scope

    def may(self, scope: Scope) -> bool:
        return SCOPES.index(self.scope) >= SCOPES.index(scope)


def create(session: Session, name: str, scope: Scope) -> str:
    """Returns the secret, which cannot be read again."""
    if not (name.strip() and name.isprintable() and len(name) <= MAX_NAME_LENGTH):
        raise InvalidInput("name", f"should be printable text of 1 to {MAX_NAME_LENGTH} characters")
    if session.get(TokenRow, name):
        raise InvalidInput("name", f"{name!r} is taken, and a name is never reused; choose another")
    secret = f"gms_{secrets.token_urlsafe(32)}"
    session.add(TokenRow(name=name, sha256=_hash(secret), scope=scope))
    return secret


def revoke(session: Session, name: str) -> None:
    """The row stays, so that revoking the last token does not open the server."""
    if not (name.isprintable() and (row := session.get(TokenRow, name))):
        raise NotFound(f"no token is named {name!r}")
    row.revoked_at = row.revoked_at or now()


def listing(session: Session) -> list[dict[str, str | None]]:
    return [
        {
            "name": row.name,
            "scope": row.scope,
            "created_at": row.created_at.isoformat(timespec="seconds"),
            "revoked_at": row.revoked_at.isoformat(timespec="seconds") if row.revoked_at else None,
        }
        for row in session.scalars(select(TokenRow).order_by(TokenRow.created_at))
    ]


def ever_made(connection: Connection) -> bool:
    return bool(connection.scalar(_ANY))


def callers(connection: Connection, offered: Collection[str]) -> dict[str, Caller]:
    """By secret, for those that are valid."""
    by_hash = {_hash(secret): secret for secret in offered if secret}
    rows = connection.execute(_LIVE, {"hashes": list(by_hash)}) if by_hash else ()
    return {by_hash[sha256]: Caller(name, scope) for sha256, name, scope in rows}


def _hash(secret: str) -> str:
    """256 random bits need no salt and no slow hash."""
    return hashlib.sha256(secret.encode(errors="backslashreplace")).hexdigest()
