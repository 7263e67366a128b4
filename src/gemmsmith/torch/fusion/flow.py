"""Where a method's values go, as far as straight-line code shows. In any doubt, the answer is None or False."""

import ast
from collections.abc import Collection, Iterator

from gemmsmith.torch.fusion.source import Source

# These evaluate all their children, in the order of their fields, and change nothing.
_INERT = (
    *(ast.Name, ast.Constant, ast.Attribute, ast.Subscript, ast.Slice, ast.Tuple, ast.List, ast.Starred),
    *(ast.BinOp, ast.UnaryOp, ast.keyword, ast.Expr),
)
_INERT_METHODS = {"view", "reshape", "unflatten", "transpose", "permute", "contiguous", "size", "to", "float"}


class Flow:
    def __init__(self, source: Source) -> None:
        definition, code = source.definition, source.function.__code__
        self.parents = {child: node for node in ast.walk(definition) for child in ast.iter_child_nodes(node)}
        # A closure could read or change a variable at any time.
        self.variables = set(code.co_varnames) - set(code.co_cellvars)
        self.this = code.co_varnames[0] if code.co_argcount else ""
        if any(not isinstance(mention.ctx, ast.Load) for mention in _mentions(definition, self.this)):
            self.this = ""
        self._definition = definition
        self._following = {
            statement: block[index + 1 :] for block in _blocks(definition.body) for index, statement in enumerate(block)
        }
        # Each block's nodes, in the order in which they are evaluated.
        self.blocks = [
            [step for statement in block for step in _steps(statement)] for block in _blocks(definition.body)
        ]

    def attribute(self, node: ast.AST | None) -> str | None:
        """The name in a call `self.name(...)` with one positional argument."""
        match node:
            case ast.Call(ast.Attribute(ast.Name(this), name), [argument]) if this == self.this:
                return None if isinstance(argument, ast.Starred) else name
        return None

    def calls_to(self, name: str) -> int:
        called = (parent.func for parent in self.parents if isinstance(parent, ast.Call))
        return sum(isinstance(callee, ast.Attribute) and callee.attr == name for callee in called)

    def use(self, node: ast.AST) -> ast.AST | None:
        """The expression that hands the node's value to its only consumer: itself, or a variable that held it."""
        match self.parents[node]:
            case ast.Assign([ast.Name() as target]):
                return self.read(target)
            case ast.Tuple(values) as whole:
                match self.parents[whole]:
                    case ast.Assign([ast.Tuple(targets)]) if len(targets) == len(values):
                        starred = any(isinstance(element, ast.Starred) for element in (*targets, *values))
                        return None if starred else self.read(dict(zip(values, targets, strict=True))[node])  # type: ignore[index]
        return node

    def read(self, target: ast.AST) -> ast.AST | None:
        """As `use`, for what is assigned to a variable."""
        if not isinstance(target, ast.Name) or target.id not in self.variables:
            return None
        statement: ast.AST = target
        while not isinstance(statement, ast.stmt):
            statement = self.parents[statement]
        reader = next((later for later in self._following[statement] if _mentions(later, target.id)), None)
        if not isinstance(reader, ast.Assign | ast.Return):
            return None
        mentions = _mentions(reader, target.id)
        loads = [mention for mention in mentions if isinstance(mention.ctx, ast.Load)]
        last = isinstance(reader, ast.Return) or loads != mentions or len(_mentions(self._definition, target.id)) == 2
        certain = set(mentions) <= set(_steps(reader))
        return self.use(loads[0]) if len(loads) == 1 and last and certain else None

    def consumer(self, node: ast.AST) -> ast.AST | None:
        """The only expression that takes the node's value: as an operand, a first argument or a method's object."""
        if not (use := self.use(node)):
            return None
        match parent := self.parents[use]:
            case ast.BinOp():
                return parent
            case ast.Call(args=[argument]) if argument is use:
                return parent
            case ast.Attribute():
                call = self.parents[parent]
                return call if isinstance(call, ast.Call) and call.func is parent else None
        return None

    def same_input(self, first: ast.Call, second: ast.Call, allowed: Collection[ast.AST]) -> bool:
        """Whether both are always made, with one tensor that nothing changes in between, unless `allowed` does."""
        match first.args, second.args:
            case [ast.Name(name)], [ast.Name(other)] if name == other and name in self.variables:
                block = next(block for block in self.blocks if first in block)
                if second in block[block.index(first) + 1 :]:
                    between = block[block.index(first) + 1 : block.index(second)]
                    return all(step in allowed or self._leaves(step, name) for step in between)
        return False

    def _leaves(self, step: ast.AST, name: str) -> bool:
        match step:
            case ast.Name(assigned, ast.Store()):
                return assigned != name
            case ast.Call(ast.Attribute(owner, method)):
                return method in _INERT_METHODS and not (isinstance(owner, ast.Name) and owner.id == self.this)
            case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
                return False
        return isinstance(step, (*_INERT, ast.Assign))


def _blocks(body: list[ast.stmt]) -> Iterator[list[ast.stmt]]:
    """Not those of a loop or a `try`, which may be left or entered again halfway."""
    yield body
    for statement in body:
        if isinstance(statement, ast.If):
            yield from _blocks(statement.body)
            yield from _blocks(statement.orelse)


def _steps(node: ast.AST) -> Iterator[ast.AST]:
    """Any other node, such as a condition or a loop, is one step, which hides what is in it."""
    if isinstance(node, ast.Assign):
        children: list[ast.AST] = [node.value, *node.targets]
    else:
        children = list(ast.iter_child_nodes(node)) if isinstance(node, (*_INERT, ast.Call, ast.Return)) else []
    for child in children:
        if isinstance(child, ast.expr | ast.keyword):
            yield from _steps(child)
    yield node


def _mentions(node: ast.AST, name: str) -> list[ast.Name]:
    return [found for found in ast.walk(node) if isinstance(found, ast.Name) and found.id == name]
