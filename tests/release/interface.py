"""Describes the public names, signatures and flags of the installed refzoo."""

import inspect

import typer

import refzoo
from refzoo.cli import app


def parameters(function):
    """Each as "name kind default"."""
    described = []
    for parameter in inspect.signature(function).parameters.values():
        default = "required" if parameter.default is parameter.empty else repr(parameter.default)
        described.append(f"{parameter.name} {parameter.kind.name} {default}")
    return described


def members(kind):
    """The methods and attributes that refzoo gives a class, also through its bases."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("refzoo")]
    return sorted({name for base in ours for name in vars(base) if not name.startswith("_")})


def public_objects():
    found = {"Tokenizer": inspect.signature(refzoo.load_tokenizer).return_annotation}
    for package in (refzoo, refzoo.ops, refzoo.models):
        found |= {f"{package.__name__}.{name}": getattr(package, name) for name in package.__all__}
    for name, plot in inspect.getmembers(found.pop("refzoo.plots"), inspect.isfunction):
        if plot.__module__.startswith("refzoo.plots") and not name.startswith("_"):
            found[f"refzoo.plots.{name}"] = plot
    for name, kind in list(found.items()):
        if inspect.isclass(kind):
            found |= {f"{name}.{member}": getattr(kind, member) for member in members(kind)}
    return found


def public_interface():
    names = {}
    for name, value in public_objects().items():
        is_error = inspect.isclass(value) and issubclass(value, Exception)
        names[name] = parameters(value) if callable(value) and not is_error else None
    commands = {}
    for name, command in typer.main.get_command(app).commands.items():
        flags = {}
        arguments = []
        for given in command.params:
            default = "required" if given.required else str(given.default)
            if given.param_type_name == "option":
                flags |= dict.fromkeys([*given.opts, *given.secondary_opts], default)
            else:
                arguments.append(f"{given.name} {default}")
        commands[name] = {"arguments": arguments, "flags": flags}
    return {"names": names, "commands": commands}
