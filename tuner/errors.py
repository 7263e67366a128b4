"""The errors that users see. Each message is one line that names the cause and, where there is one, the remedy."""


class GemmsmithError(Exception):
    """The base of every error that gemmsmith raises on purpose."""


class InvalidInput(GemmsmithError, ValueError):
    """The request or call cannot be served as it stands; `field` is the part to change."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field, self.problem = field, problem

    def __str__(self) -> str:
        return f"{self.field}: {self.problem}"


class GpuError(GemmsmithError):
    """The driver, or a library that measuring needs, is missing or has failed."""


class Cancelled(GemmsmithError):
    """Tuning stopped because it was asked to."""


class Busy(GemmsmithError):
    """The same request should succeed shortly."""
