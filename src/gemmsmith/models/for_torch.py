"""`--for torch`: the functions that `swap`, `tune` and `from_pretrained` ask for.

Those decide by what a model's code does, and not by its names. So the model is built, with no weights, and
`gemmsmith.torch` itself is asked. That is done in the builder's process, as this one may not import PyTorch.
"""

from collections import Counter
from dataclasses import dataclass, replace

from pydantic import TypeAdapter

from gemmsmith.models.description import Checkpoint
from gemmsmith.models.formats import PLAIN_TYPES, Format
from gemmsmith.models.needs import Need, Needs, check_fields
from gemmsmith.models.rows import LeftOut, Note, Options
from gemmsmith.models.sources import builder_process, quantisation, safetensors
from gemmsmith.models.sources.config import Config
from gemmsmith.models.types import spelt
from gemmsmith.tuner.errors import InvalidInput


@dataclass(frozen=True)
class Question:
    checkpoint: Checkpoint  # without its tensors
    dtype: str
    stored: dict[str, Format] | None  # by a checkpoint's paths, the quantised layers that its headers show


@dataclass(frozen=True)
class Answer:
    needs: list[Need]
    left_out: list[str]
    notes: list[str]


QUESTION = TypeAdapter(Question)
ANSWER: TypeAdapter[Answer | str] = TypeAdapter(Answer | str)


def needs(checkpoint: Checkpoint, options: Options) -> Needs:
    _check(options)
    config = Config(checkpoint.config)
    if not config.model_type:
        raise InvalidInput("file", "has no model_type, so --for torch cannot build the model; give its config.json")
    builder_process.require("--for torch needs PyTorch and transformers; install gemmsmith[models]")
    declared = quantisation.read(config, checkpoint.quantiser)
    formats = None if checkpoint.tensors is None else safetensors.read(checkpoint.tensors, config, declared).stored
    dtype = spelt(options.fields.get("dtype") or config.find("dtype", "torch_dtype")) or _commonest(formats)
    if not dtype:
        dtype = "bf16" if declared else "f32"
        yield Note(f"the model names no type, so {dtype} is assumed; --dtype sets it")
    if declared and dtype not in ("f16", "bf16"):
        if "dtype" in options.fields:
            raise InvalidInput("dtype", f"should be f16 or bf16 for a quantised checkpoint, not {dtype}")
        dtype = "bf16"
    if dtype not in PLAIN_TYPES:
        raise InvalidInput("dtype", f"should be the type that the model is loaded in: {', '.join(PLAIN_TYPES)}")

    stored = formats and {path: found for path, found in formats.items() if found.quantised}
    answer = ask(Question(replace(checkpoint, tensors=None), "f32" if dtype == "tf32" else dtype, stored))
    yield from map(Note, answer.notes)
    yield from (LeftOut(1, reason) for reason in answer.left_out)
    for need in answer.needs:
        in_tf32 = dtype == "tf32" and need.fields.get("dtype") == "f32"
        yield replace(need, fields=need.fields | {"dtype": "tf32"}) if in_tf32 else need


def ask(question: Question) -> Answer:
    builder_process.harmless(question.checkpoint.config)  # which refuses at once what would only run into a cap
    return builder_process.ask("gemmsmith.torch.needs", QUESTION.dump_python(question), ANSWER)


def _check(options: Options) -> None:
    if options.tp > 1 or (options.ep or 1) > 1:
        problem = "does not go with --for torch, whose kernels multiply whole weights on one GPU"
        raise InvalidInput("tp" if options.tp > 1 else "ep", problem)
    check_fields(options, "torch")


def _commonest(formats: dict[str, Format] | None) -> str | None:
    types = Counter(found.b_dtype for found in (formats or {}).values() if not found.quantised)
    return types.most_common(1)[0][0] if types else None
