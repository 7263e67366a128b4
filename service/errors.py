"""The service's own refusals."""

from gemmsmith.tuner.errors import GemmsmithError


class ServiceError(GemmsmithError):
    """A request that failed, with the HTTP status that says how."""

    def __init__(self, status: int, detail: str) -> None:
        super().__init__(detail)
        self.status = status


class NotFound(ServiceError):
    def __init__(self, detail: str) -> None:
        super().__init__(404, detail)
