"""Workload JSON: an object, a list of them, such a list under "workloads", or one object a line."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from gemmsmith.models.rows import LeftOut, Row
from gemmsmith.service.imports.table import REMARKS
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.workload.fields import FIELDS

MAX_OBJECTS = 500_000

_SPACE = re.compile(r"\s*")


class JsonObject(dict[str, Any]):
    __slots__ = ("line",)
    line: int


def recognises(text: str) -> bool:
    return bool(re.match(r"\s*(\{|\[\s*[{\]])", text))


def check_preamble(text: str) -> None:
    """For text in no known format: names the cause, if it is JSON under a comment or in a Markdown fence."""
    if start := re.search(r"^[ \t]*(\{|\[\s*\{)", text[:4096], re.MULTILINE):
        line = text.count("\n", 0, start.start()) + 1
        raise InvalidInput("file", f"has text above the JSON on line {line}; JSON allows no comment, title or fence")


def parse(text: str) -> list[Any]:
    """The values in `text`, whose objects know their lines."""
    lines = islice(_object_lines(text), MAX_OBJECTS)

    def located(pairs: list[tuple[str, Any]]) -> JsonObject:
        value = JsonObject()
        if not (line := next(lines, None)):
            raise InvalidInput("file", f"has more than the limit of {MAX_OBJECTS:,} JSON objects; divide it")
        value.line = line
        for key, member in pairs:
            if key in value and value[key] != member:
                raise InvalidInput("file", f"line {value.line}: the key {key!r} appears twice; remove one")
            value[key] = member
        return value

    decoder, values, end = json.JSONDecoder(object_pairs_hook=located), [], 0
    try:
        while (space := _SPACE.match(text, end)) and space.end() < len(text):
            value, end = decoder.raw_decode(text, space.end())
            values.append(value)
    except InvalidInput:
        raise
    except (ValueError, RecursionError) as error:
        raise InvalidInput("file", f"is not valid JSON: {error}") from None
    return values


def _object_lines(text: str) -> Iterator[int]:
    """The line on which each object opens, in the order in which they close."""
    line, opened = 1, []
    for token in re.finditer(r'"(?:\\.|[^"\\]++)*+"|[{}\n]', text):
        match token[0]:
            case "\n":
                line += 1
            case "{":
                opened.append(line)
            case "}":
                yield opened.pop()


def read(values: list[Any]) -> Iterator[Row | LeftOut]:
    for value in values:
        items = value
        if isinstance(value, JsonObject) and "workloads" in value:
            if stray := [key for key in value if key in FIELDS and key != "name"]:
                problem = f"{stray[0]!r} stands beside the list of workloads; give it in each, or as an option"
                raise InvalidInput("file", f"line {value.line}: {problem}")
            items = value["workloads"]
        for item in items if isinstance(items, list) else [items]:
            if not isinstance(item, JsonObject):
                raise InvalidInput("file", f"each workload should be a JSON object, not {json.dumps(item)[:40]}")
            yield Row(item.line, {key: item[key] for key in item if key.strip().lower() not in REMARKS})
