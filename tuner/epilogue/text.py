"""An epilogue as it was typed: its syntax tree, and errors that point at a place in it. Nothing here runs it."""

import ast
import re
from keyword import kwlist
from typing import NoReturn

from gemmsmith.tuner.epilogue.language import MAX_DEPTH, MAX_LENGTH
from gemmsmith.tuner.errors import InvalidInput

_INVISIBLE = re.compile(r"[\s\ufeff\u200b]")
_UNEXPECTED = re.compile(r"[^A-Za-z0-9_ .,;:=+\-*/%()\[\]<>!\\]")
_BACKSLASH_IN_A_LINE = re.compile(r"\\(?!$)")
_WITH_A_REMEDY = ("if", "else", "and", "or")  # the parser says what to write for these
_RESERVED = re.compile(rf"\b({'|'.join(word for word in (*kwlist, '__debug__') if word not in _WITH_A_REMEDY)})\b")
TOO_DEEP = f"this is nested more deeply than the limit of {MAX_DEPTH} operations"


class TextError(InvalidInput):
    """A mistake at one place. Its line is `before` and then `after`."""

    before = after = ""


class Text:
    """Indentation means nothing, and `#` starts a comment."""

    def __init__(self, text: str) -> None:
        if (length := len(text) - text.count("\r\n")) > MAX_LENGTH:
            raise InvalidInput("epilogue", f"has {length} characters, and the limit is {MAX_LENGTH}")
        lines = [_INVISIBLE.sub(" ", line.partition("#")[0]).rstrip() for line in text.splitlines()]
        self._lines = [line.lstrip() for line in lines]
        self._indents = [len(line) - len(line.lstrip()) for line in lines]

    def statements(self) -> list[ast.stmt]:
        for number, line in enumerate(self._lines, 1):
            if found := _UNEXPECTED.search(line):
                self._fail_at(number, found.start(), f"the character {found[0]!r} has no meaning here")
            if found := _BACKSLASH_IN_A_LINE.search(line):
                self._fail_at(number, found.start(), "a backslash can only end a line; put ; between statements")
            if found := _RESERVED.search(line):
                self._fail_at(number, found.start(), f"{found[0]} is a word of Python's, and cannot be used here")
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
        before, after = self._lines[line - 1][:offset], self._lines[line - 1][offset:]
        excerpt = f", at {after[:24] + '…' * (len(after) > 24)!r}" if after else ""
        place = f"line {line}, column {self._indents[line - 1] + offset + 1}{excerpt}"
        error = TextError("epilogue", f"{place}: {problem}")
        error.before, error.after = before, after
        raise error from None
