"""What programs are written against, as JSON values. It describes whichever gemmsmith is on the path."""

import dataclasses
import inspect
from importlib import import_module

from typer.main import get_command

from gemmsmith.service.cli import app


def commands(command=None, path="gemmsmith"):
    """The arguments of each command, by position, and its options, by flag."""
    command, found = command or get_command(app), {}
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    for parameter in command.params:
        names = (
            [str(arguments.index(parameter))]
            if parameter in arguments
            else [*parameter.opts, *parameter.secondary_opts]
        )
        form = {"many": parameter.multiple or parameter.nargs == -1, "flag": getattr(parameter, "is_flag", False)}
        values = {"required": parameter.required, "default": str(parameter.default), "variable": parameter.envvar}
        found |= dict.fromkeys(names, form | values)
    below = (commands(subcommand, f"{path} {name}") for name, subcommand in getattr(command, "commands", {}).items())
    return {path: found} | {name: options for subcommands in below for name, options in subcommands.items()}


def signatures(module_name):
    """The parameters of each public function, class and method. A property or field has None."""
    module, found = import_module(module_name), {}
    for name in module.__all__:
        value = getattr(module, name)
        found[name] = _parameters(value.__init__ if inspect.isclass(value) else value)
        if dataclasses.is_dataclass(value):
            found |= {f"{name}.{field.name}": None for field in dataclasses.fields(value)}
        for member, attribute in inspect.getmembers(value) if inspect.isclass(value) else ():
            public = not member.startswith("_") or member in ("__call__", "__enter__", "__exit__")
            if public and (inspect.isfunction(attribute) or isinstance(attribute, property)):
                found[f"{name}.{member}"] = _parameters(attribute)
    return found


def _parameters(function):
    if not inspect.isfunction(function):
        return None
    return [
        {
            "name": parameter.name,
            "kind": parameter.kind.name,
            "default": _default(parameter.default),
        }
        for parameter in inspect.signature(function).parameters.values()
    ]


def _default(value):
    if value is inspect.Parameter.empty:
        return None
    return "a function" if inspect.isfunction(value) else repr(value)  # whose repr has an address
