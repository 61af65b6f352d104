"""The code of a run that has no script file: the running cell, and the functions and classes that cells have made."""

import ast
import builtins
import contextlib
import dis
import functools
import inspect
import linecache
import os
import sys
import traceback
from types import CodeType
from typing import Any

from . import code, secrets

CONSTANTS = (int, float, complex, str, bytes, bool, type(None), type(...))
DEEPEST = 6  # of decorators, closures and classes within classes


def is_ipython() -> bool:
    """Its %run gives a script a main module with a file, as Python does."""
    return hasattr(builtins, "__IPYTHON__") and not hasattr(sys.modules["__main__"], "__file__")


def is_interactive() -> bool:
    return is_ipython() or not os.path.isfile(sys.argv[0])


def running_cell() -> str | None:
    """A digest of its syntax, or None where Python has not kept its text."""
    text = running_text()
    return code.digests(text.encode())["digest"] if text else None


def running_text() -> str:
    if sys.argv[0] == "-c" and not is_ipython():
        return sys.orig_argv[-len(sys.argv)]
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()) if frame.f_globals is namespace())
    files = [frame.f_code.co_filename for frame in frames if not frame.f_code.co_flags & inspect.CO_NEWLOCALS]
    return "".join(line for file in dict.fromkeys(files) for line in linecache.getlines(file))


def namespace() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def definitions() -> dict[str, str]:
    """A digest of each function and class, and of each constant that they or the running cell only read."""
    blocks: list[CodeType] = []
    found = {}
    for name, value in list(namespace().items()):
        is_earlier_output = not name.strip("_0123456789")
        if not (is_earlier_output or is_constant(value)) and (its_outline := outline(value, blocks)):
            found[name] = code.digest(its_outline)
    with contextlib.suppress(SyntaxError):
        outline(compile(running_text(), "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), blocks)
    instructions = [each for block in blocks for each in dis.get_instructions(block)]
    read = {each.argval for each in instructions if each.opname in ("LOAD_NAME", "LOAD_GLOBAL")}
    assigned = {each.argval for each in instructions if each.opname in ("STORE_NAME", "STORE_GLOBAL")}
    for name in (read - assigned) & namespace().keys():
        if is_constant(value := namespace()[name]):
            found[name] = code.digest(secrets.blanked({name: value}))
    return found


def is_constant(value: Any) -> bool:
    return all(map(is_constant, value)) if type(value) is tuple else type(value) in CONSTANTS


def outline(value: Any, blocks: list[CodeType], depth: int = 0) -> Any:
    """What the user's own code in a value does, without its place in a cell. Its blocks of bytecode go to `blocks`."""
    if is_constant(value):
        return repr(value)
    if type(value) is frozenset:
        return sorted(map(repr, value))
    if type(value) is CodeType:
        blocks.append(value)
        return value.co_code, value.co_names, [outline(each, blocks) for each in value.co_consts]
    parts = parts_of(value) if depth < DEEPEST else []
    return [each for part in parts if (each := outline(part, blocks, depth + 1))]


def parts_of(value: Any) -> list[Any]:
    kind = type(value)
    if inspect.isfunction(value) and value.__globals__ is namespace():
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        enclosed = inspect.getclosurevars(value).nonlocals.values()
        return [value.__code__, *defaults, *filter(callable, enclosed)]
    if issubclass(kind, type) and value.__module__ == "__main__":
        members = [each for name, each in vars(value).items() if not (name.startswith("__") and is_constant(each))]
        return [tuple(base.__name__ for base in value.__bases__), *members]
    if kind is property:
        return [value.fget]
    if kind is functools.partial:
        return [value.func, *value.args, *value.keywords.values()]
    if kind in (staticmethod, classmethod):
        return [value.__func__]
    wrapped = inspect.getattr_static(value, "__wrapped__", None) if callable(value) else None
    return [wrapped] if callable(wrapped) else []
