"""The public names: what the package exports, and what `theory` and `integrations` define."""

import importlib
import inspect
import pkgutil

import sgdhess_fused
from sgdhess_fused import integrations


def defined_in(module):
    return {
        name: value
        for name, value in vars(module).items()
        if not name.startswith("_") and getattr(value, "__module__", None) == module.__name__
    }


def public_objects():
    """Each public class and function, by its dotted path."""
    exported = {name: getattr(sgdhess_fused, name) for name in sgdhess_fused.__all__}
    found = {f"sgdhess_fused.{n}": v for n, v in exported.items() if not inspect.ismodule(v)}
    modules = [value for value in exported.values() if inspect.ismodule(value)]
    for info in pkgutil.iter_modules(integrations.__path__, f"{integrations.__name__}."):
        if "._" not in info.name:
            modules.append(importlib.import_module(info.name))
    for module in modules:
        found |= {f"{module.__name__}.{n}": v for n, v in defined_in(module).items()}
    return found


def own_members(cls):
    """The public methods and properties that a class has from this package."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("sgdhess_fused")]
    members = {name: value for base in reversed(ours) for name, value in vars(base).items()}
    return {
        name: getattr(cls, name)
        for name, value in members.items()
        if (name == "__call__" or not name.startswith("_"))
        and (inspect.isroutine(value) or isinstance(value, property))
    }


def arguments(value):
    """[name, kind, default] of each argument. A property or an exception has none."""
    if isinstance(value, property) or (isinstance(value, type) and issubclass(value, Exception)):
        return []
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(value).parameters.values()
    ]
