"""A function's syntax tree, and the function that an edited tree gives."""

import __future__

import ast
import inspect
import linecache
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache, update_wrapper
from types import CodeType, FunctionType
from typing import Any

Edits = Mapping[ast.AST, Callable[[Any], ast.AST]]  # each takes a copy of its node, whose children are already edited


@dataclass(frozen=True)
class Source:
    function: FunctionType
    definition: ast.FunctionDef
    module: ast.Module  # as much of the file as decides how the definition compiles

    @classmethod
    def of(cls, function: object) -> "Source | None":
        """None unless the text compiles to the very code that is loaded, since a file may change once imported."""
        if not inspect.isfunction(function):
            return None
        code = function.__code__
        statements = _parsed("".join(linecache.getlines(code.co_filename, function.__globals__)))
        imports = [statement for statement in statements if _imports(statement)]
        for statement in (statement for statement in statements if (statement.end_lineno or 0) >= code.co_firstlineno):
            for node in ast.walk(statement):
                if isinstance(node, ast.FunctionDef) and _first_line(node) == code.co_firstlineno:
                    # An imported name's methods are called by other instructions. A notebook compiles without them.
                    sources = (cls(function, node, ast.Module([*prelude, statement], [])) for prelude in (imports, []))
                    return next((source for source in sources if source._compiled({}) == code), None)
        return None

    def edited(self, edits: Edits) -> Callable[..., Any]:
        """With the same globals, and the same file and lines in a traceback."""
        old, code = self.function, self._compiled(edits)
        assert code and code.co_freevars == old.__code__.co_freevars
        new = FunctionType(code, old.__globals__, old.__name__, old.__defaults__, old.__closure__)
        new.__kwdefaults__ = old.__kwdefaults__
        return update_wrapper(new, old)

    def _compiled(self, edits: Edits) -> CodeType | None:
        old, tree = self.function.__code__, ast.fix_missing_locations(_copy(self.module, edits))
        flags = old.co_flags & __future__.annotations.compiler_flag
        try:
            codes = _codes(compile(tree, old.co_filename, "exec", flags, dont_inherit=True))
        except SyntaxError:
            return None
        place = old.co_qualname, old.co_firstlineno
        return next((code for code in codes if (code.co_qualname, code.co_firstlineno) == place), None)


@lru_cache(maxsize=8)
def _parsed(text: str) -> list[ast.stmt]:
    try:
        with warnings.catch_warnings(action="ignore"):  # its import has given them
            return ast.parse(text).body
    except (SyntaxError, ValueError):
        return []


def _imports(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.ClassDef | ast.FunctionDef):
        return False
    return any(isinstance(node, ast.Import | ast.ImportFrom) for node in ast.walk(statement))


def _first_line(definition: ast.FunctionDef) -> int:
    return min([definition.lineno, *(decorator.lineno for decorator in definition.decorator_list)])


def _copy(node: Any, edits: Edits) -> Any:
    if isinstance(node, list):
        return [_copy(child, edits) for child in node]
    if not isinstance(node, ast.AST):
        return node
    copy = type(node)(**{name: _copy(value, edits) for name, value in ast.iter_fields(node)})
    ast.copy_location(copy, node)
    return ast.copy_location(edits[node](copy), node) if node in edits else copy


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)
