"""What the words of a search can mean."""

import re
from collections.abc import Iterator

from sqlalchemy import ColumnElement, Text, and_, cast, exists, false, func, or_, select
from sqlalchemy.orm import aliased

from gemmsmith.service.catalogue import types_named
from gemmsmith.service.glossary import workload_fields
from gemmsmith.service.store.tables import JobRow, KernelRow, LayerRow
from gemmsmith.tuner.workload.fields import Workload

Condition = ColumnElement[bool]

_FORMATS = {
    "mxfp4": ("b_dtype=e2m1", "scale_dtype=e8m0"),
    "mxfp8": ("b_dtype=e4m3", "scale_dtype=e8m0"),
    "nvfp4": ("scale_dtype=e4m3",),
}


def split(search: str) -> list[str]:
    search = re.sub(r"(?<=\d)\s+bits?\b", "-bit", search, flags=re.IGNORECASE)
    return re.sub(r"(?<=\d)\s*[xX×]\s*(?=\d)", "x", search).split()


def of_job(word: str) -> Condition:
    """Part of its name or of a layer's, or a field of its workload."""
    layers = select(LayerRow.job_id).where(LayerRow.name.icontains(word, autoescape=True))
    terms = _FORMATS.get(word.lower(), [word.lower()])
    fields = and_(*(or_(false(), *_of_fields(term)) for term in terms))
    return or_(JobRow.name.icontains(word, autoescape=True), JobRow.id.in_(layers), fields)


def of_kernel(word: str) -> Condition:
    """What it means to a job, or else a shape, a size, a type, part of an intrinsic, or the start of an id."""
    k, lower = KernelRow, word.lower()
    meanings: list[Condition] = [k.function_id.in_(select(JobRow.function_id).where(of_job(word)))]
    if re.fullmatch(r"\d{1,10}(x\d{1,10}){1,2}", word):
        sizes = zip((k.k, k.n, k.m), reversed(word.split("x")), strict=False)
        meanings.append(and_(*(column == int(size) for column, size in sizes)))
    elif re.fullmatch(r"\d{1,10}", word):  # many ids start like a size, so they count only if no kernel has that size
        is_size = exists().where(_has_size(aliased(k), int(word)))
        meanings += [_has_size(k, int(word)), and_(k.id.startswith(word), ~is_size)]
    elif named := types_named(word):
        meanings += [k.a_dtype.in_(named), k.b_dtype.in_(named)]
    else:
        meanings += [column.startswith(lower, autoescape=True) for column in (k.id, k.intrinsic)]
        meanings.append(k.intrinsic.contains(f"_{lower}", autoescape=True))
    return or_(*meanings)


def _has_size(kernel: type[KernelRow], size: int) -> Condition:
    return or_(kernel.m == size, kernel.n == size, kernel.k == size)


def _of_fields(word: str) -> Iterator[Condition]:
    """A field that is set, as `gate`; one of its choices, as `halves`; both, as `top_k=2`; or a name in its epilogue.

    A job's workload is far smaller to read than a manifest, and has only the fields that differ from their defaults.
    """
    name, equals, value = word.partition("=")
    for field in workload_fields().values():
        stored = cast(JobRow.request[("workload", field.name)].as_string(), Text)
        if field.name == name and equals and not field.checkbox:
            yield func.coalesce(stored, field.default) == value
        elif field.name == name and name not in ("name", "m", "n", "k"):
            yield stored.is_(None) if value == "false" else stored.is_not(None)
        elif field.name in ("a_dtype", "b_dtype") and (named := types_named(word)):
            yield func.coalesce(stored, Workload.model_fields[field.name].default).in_(named)
        elif word in field.choices and field.name not in ("dtype", "out_dtype"):
            yield stored == word
        elif field.name == "epilogue" and re.fullmatch(r"[a-z_][a-z0-9_]+", word):
            yield and_(stored.is_not(None), func.lower(stored).regexp_match(f"(^|[^a-z0-9_]){word}($|[^a-z0-9_])"))
