"""What programs are written against, as JSON values. It describes whichever gemmsmith is on the path."""

import dataclasses
import inspect
from importlib import import_module

from typer.main import get_command

from gemmsmith.service.cli import app


def commands(command=None, path="gemmsmith"):
    """The arguments of each command, by position, and its options, by flag."""
    command, found = command or get_command(app), {}
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for each in command.params:
        names = [str(arguments.index(each))] if each in arguments else [*each.opts, *each.secondary_opts]
        form = {"many": each.multiple or each.nargs == -1, "flag": getattr(each, "is_flag", False)}
        values = {"required": each.required, "default": str(each.default), "variable": each.envvar}
        found |= dict.fromkeys(names, form | values)
    below = (commands(each, f"{path} {name}") for name, each in getattr(command, "commands", {}).items())
    return {path: found} | {name: options for each in below for name, options in each.items()}


def signatures(module_name):
    """The parameters of each public function, class and method. A property or field has None."""
    module, found = import_module(module_name), {}
    for name in module.__all__:
        value = getattr(module, name)
        found[name] = _parameters(value.__init__ if inspect.isclass(value) else value)
        if dataclasses.is_dataclass(value):
            found |= {f"{name}.{field.name}": None for field in dataclasses.fields(value)}
        for member, each in inspect.getmembers(value) if inspect.isclass(value) else ():
            public = not member.startswith("_") or member in ("__call__", "__enter__", "__exit__")
            if public and (inspect.isfunction(each) or isinstance(each, property)):
                found[f"{name}.{member}"] = _parameters(each)
    return found


def _parameters(function):
    if not inspect.isfunction(function):
        return None
    return [
        {
            "name": each.name,
            "kind": each.kind.name,
            "default": _default(each.default),
        }
        for each in inspect.signature(function).parameters.values()
    ]


def _default(value):
    if value is inspect.Parameter.empty:
        return None
    return "a function" if inspect.isfunction(value) else repr(value)  # whose repr has an address
