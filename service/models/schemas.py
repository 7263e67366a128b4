"""The bodies of POST /v1/models, which the server and the client share."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import BaseModel, Field, StringConstraints

from gemmsmith.service.schemas import Request, Text
from gemmsmith.tuner.workload.spec import MAX_NAME_LENGTH

MAX_LAYERS = 20_000
MAX_REASON = 500


class Layer(Request):
    name: Text
    job_id: Text
    count: int | None = Field(None, ge=1, le=10**12, description="Its calls in one pass through the model, if known")


class Engine(Request):
    """What the model's functions were chosen for. Its page shows how to give that engine the bundle."""

    name: Literal["torch", "vllm"]
    tp: int = Field(1, ge=1, lt=10**6, description="The GPUs that its layers are divided among")
    ep: int = Field(1, ge=1, lt=10**6, description="The GPUs that its experts are divided among")

    @classmethod
    def of(cls, name: str | None, tp: int, ep: int | None) -> "Engine | None":
        """From the options that a file was imported with."""
        return cls.model_validate({"name": name, "tp": tp, "ep": ep or 1}) if name else None


class ModelRequest(Request):
    name: Text
    layers: list[Layer] = Field(min_length=1, max_length=MAX_LAYERS)
    left_out: list[Annotated[str, StringConstraints(max_length=MAX_REASON, pattern=r"^[^\x00]*$")]] = Field(
        [], max_length=MAX_LAYERS, description="What else the model has, and why it is not tuned"
    )
    engine: Engine | None = None

    @classmethod
    def of(cls, name: str, layers: list[Layer], left_out: Sequence[str], engine: Engine | None) -> "ModelRequest":
        """Cuts text that came from a file, or from its name, down to what can be stored."""
        reasons = [_printable(reason)[:MAX_REASON] for reason in left_out[:MAX_LAYERS]]
        title = _printable(name).strip()[-MAX_NAME_LENGTH:] or "model"
        return cls(name=title, layers=layers, left_out=reasons, engine=engine)


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


class Model(BaseModel):
    id: str
    url: str = Field(description="Of its page, relative to the server")
