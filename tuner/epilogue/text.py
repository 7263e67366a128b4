"""An epilogue as it was typed: its syntax tree, and errors that point at a place in it. Nothing here runs it."""

import ast
import re
from typing import NoReturn

from gemmsmith.tuner.epilogue.language import MAX_DEPTH, MAX_LENGTH
from gemmsmith.tuner.errors import InvalidInput

_INVISIBLE = re.compile(r"[\s\ufeff\u200b]")
_UNEXPECTED = re.compile(r"[^A-Za-z0-9_ .,;:=+\-*/%()\[\]<>!\\]")
TOO_DEEP = f"this is nested more deeply than the limit of {MAX_DEPTH} operations"


class Text:
    """Indentation means nothing, and `#` starts a comment."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_LENGTH:
            raise InvalidInput("epilogue", f"has {len(text)} characters, and the limit is {MAX_LENGTH}")
        lines = [_INVISIBLE.sub(" ", line.partition("#")[0]).rstrip() for line in text.splitlines()]
        self._lines = [line.lstrip() for line in lines]
        self._indents = [len(line) - len(line.lstrip()) for line in lines]

    def statements(self) -> list[ast.stmt]:
        for number, line in enumerate(self._lines, 1):
            if found := _UNEXPECTED.search(line):
                self._fail_at(number, found.start(), f"the character {found[0]!r} has no meaning here")
        try:
            return ast.parse("\n".join(self._lines)).body
        except SyntaxError as error:
            self._fail_at(error.lineno or 1, (error.offset or 1) - 1, error.msg)
        except (RecursionError, MemoryError):  # which is how Python's parser says that its stack is full
            raise InvalidInput("epilogue", TOO_DEEP) from None

    def fail(self, place: ast.expr | ast.stmt, problem: str) -> NoReturn:
        self._fail_at(place.lineno, place.col_offset, problem)

    def _fail_at(self, line: int, offset: int, problem: str) -> NoReturn:
        line, offset = min(line, len(self._lines)), max(offset, 0)
        rest = self._lines[line - 1][offset:]
        excerpt = f", at {rest[:24] + '…' * (len(rest) > 24)!r}" if rest else ""
        place = f"line {line}, column {self._indents[line - 1] + offset + 1}{excerpt}"
        raise InvalidInput("epilogue", f"{place}: {problem}") from None
