"""The service's own refusals."""

from collections.abc import Mapping

from gemmsmith.tuner.errors import GemmsmithError


class ServiceError(GemmsmithError):
    """A request that failed, with the HTTP status that says how."""

    def __init__(self, status: int, detail: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(detail)
        self.status, self.headers = status, headers


class Unauthenticated(ServiceError):
    def __init__(self, detail: str) -> None:
        super().__init__(401, detail, {"WWW-Authenticate": "Bearer"})


class Forbidden(ServiceError):
    def __init__(self, detail: str) -> None:
        super().__init__(403, detail)


class NotFound(ServiceError):
    def __init__(self, detail: str) -> None:
        super().__init__(404, detail)


def explanation(error: Exception) -> str:
    """Text that any database can store. That of an unexpected error is its type and first line."""
    text = str(error)
    if not isinstance(error, GemmsmithError):
        text = f"{type(error).__name__}: {text}".splitlines()[0].removesuffix(": ")
    return encodable(text.replace("\0", ""))


def encodable(text: str) -> str:
    """JSON can carry half of a surrogate pair in, but UTF-8 cannot carry it out."""
    return text.encode(errors="backslashreplace").decode()
