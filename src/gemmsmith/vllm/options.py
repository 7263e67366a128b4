"""What a user gives under "gemmsmith" in vLLM's --additional-config."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError

from gemmsmith.models.rows import DEFAULT_M
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.workload.spec import Spec
from gemmsmith.vllm import OPTIONS_KEY


class Options(BaseModel):
    """`m` and `trials` are those of `gemmsmith.torch.tune`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    bundle: Path | None = None
    m: int | str | list[int] = DEFAULT_M
    trials: PositiveInt | None = None

    @classmethod
    def parse(cls, given: object) -> "Options":
        if not isinstance(given, dict):
            raise InvalidInput(OPTIONS_KEY, 'should be a JSON object, such as {} or {"bundle": "kernels"}')
        if unknown := given.keys() - cls.model_fields.keys():
            raise InvalidInput(OPTIONS_KEY, f"has no option {min(unknown)!r}, only {', '.join(cls.model_fields)}")
        try:
            options = cls.model_validate(given)
        except ValidationError as error:
            first = error.errors()[0]
            raise InvalidInput(str(first["loc"][0]), first["msg"]) from None
        if options.bundle and (others := given.keys() - {"bundle"}):
            raise InvalidInput("bundle", f"leaves nothing to tune, so {min(others)} does not apply")
        Spec.parse({"m": options.m, "n": 1, "k": 1})
        return options
