"""Reading and writing the variables of the script's running functions."""

import ast
import contextlib
import ctypes
import functools
import inspect
import itertools
import linecache
import sys
import traceback
from collections.abc import Iterable
from types import FrameType, FunctionType, ModuleType
from typing import Any

from ..code import is_own_file


def callers() -> list[FrameType]:
    """The generators that stand between our loop and the script, as tqdm's does, and then the script's frame."""
    stack = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]  # documented, despite its name
    frames = []
    for frame in itertools.dropwhile(lambda each: not is_iterating(each), stack):
        frames.append(frame)
        if not is_iterating(frame):
            break
    return frames


def is_iterating(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR) or frame.f_code.co_name == "__next__"


def own_frames(until: Iterable[FrameType] = ()) -> list[FrameType]:
    """The script's frames among the callers, and on up to one of `until`."""
    frames = callers()
    while until and frames[-1] not in until and frames[-1].f_back:
        frames.append(frames[-1].f_back)
    own = [frame for frame in frames if is_own_file(frame.f_code.co_filename)] or frames[-1:]
    return [frame for frame in own if frame not in until]


def read_locals(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13 the frame keeps a copy, and so a batch's tensors. The script's `locals()` is that copy."""
    snapshot = frame.f_locals
    variables = dict(snapshot)
    is_copy = type(snapshot) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and {"locals", "vars"}.isdisjoint(frame.f_code.co_names):
        snapshot.clear()
    return {name: value for name, value in variables.items() if value is not snapshot}


def write_locals(frame: FrameType, values: dict[str, Any]) -> None:
    snapshot = frame.f_locals
    snapshot.update(values)
    if type(snapshot) is dict:  # before Python 3.13 it is a copy
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def lasting_variables(frame: FrameType, epoch_line: int) -> dict[str, Any]:
    """A function's, or those of a module whose own code loops. All of them, if the frame's code has no file."""
    is_function = frame.f_code.co_flags & inspect.CO_NEWLOCALS
    variables = read_locals(frame) if is_function else frame.f_globals
    source = "".join(linecache.getlines(frame.f_code.co_filename))
    line = frame.f_code.co_firstlineno if is_function else None
    names = names_read_later(source, line, epoch_line) if source else None
    return {name: x for name, x in variables.items() if name[:2] != "__" and (names is None or name in names)}


def module_variables(namespace: dict[str, Any]) -> dict[str, Any]:
    """Any other module may read them. What was only defined or imported is left out, since there may be thousands."""

    def is_definition(name: str, value: Any) -> bool:
        if isinstance(value, type):
            return value.__name__ == name and value.__module__ != namespace.get("__name__")
        if type(value) is FunctionType:
            return value.__name__ == name and not (value.__closure__ or vars(value))
        return isinstance(value, ModuleType)

    return {name: x for name, x in namespace.items() if name[:2] != "__" and not is_definition(name, x)}


def declared_global(namespace: dict[str, Any]) -> set[str]:
    """The names that the module's functions assign to."""
    with contextlib.suppress(SyntaxError):
        tree = ast.parse("".join(linecache.getlines(namespace.get("__file__") or "")))
        return {name for node in ast.walk(tree) if isinstance(node, ast.Global) for name in node.names}
    return set()


@functools.cache
def names_read_later(source: str, function_line: int | None, epoch_line: int) -> set[str] | None:
    """The names that may be read in a later turn of a loop than the one that has set them, or after that loop.

    Any other, such as a batch or its logits, is set again before it is used, so a checkpoint can do without it.
    """
    read_later: set[str] = set()

    def visit(node: Any, is_set: set[str]) -> None:
        if isinstance(node, list):
            for each in node:
                visit(each, is_set)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            is_set.add(node.id)
        elif isinstance(node, ast.Name):
            read_later.update({node.id} - is_set)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            visit([ast.Name(node.target.id, ast.Load()), node.value], is_set)
        elif isinstance(node, ast.For) and node.lineno <= epoch_line <= (node.iter.end_lineno or 0):
            visit(node.iter, is_set)
            for statement in *node.body, *node.orelse:  # any of them may call the loop over the batches
                visit(statement, set())
            is_set.clear()
        elif isinstance(node, ast.For | ast.While):
            visit(getattr(node, "iter", None), is_set)
            visit([getattr(node, "target", None), getattr(node, "test", None), node.body], set())
            visit(node.orelse, set())
            is_set.clear()
        elif isinstance(node, ast.FunctionDef | ast.Lambda):
            visit(node.args, is_set)
            visit(node.body, {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)})
            is_set.add(getattr(node, "name", ""))
        elif isinstance(node, ast.If | ast.IfExp | ast.BoolOp | ast.Try | ast.match_case | ast.ClassDef):
            for _, branch in ast.iter_fields(node):  # it may not run, so what it sets does not count afterwards
                visit(branch, in_branch := set(is_set))
                is_set &= in_branch
        elif hasattr(node, "generators"):  # a comprehension has names of its own
            visit(sorted(ast.iter_child_nodes(node), key=lambda each: each not in node.generators), set(is_set))
        elif isinstance(node, ast.AST):  # a target is set after its value is read
            fields = sorted(ast.iter_fields(node), key=lambda field: field[0] not in ("value", "iter"))
            visit([value for _, value in fields], is_set)

    try:
        tree: Any = ast.parse(source)
    except SyntaxError:  # it is being edited
        return None
    if function_line:
        functions: Any = (each for each in ast.walk(tree) if isinstance(each, ast.FunctionDef))
        tree = next((each for each in functions if [*each.decorator_list, each][0].lineno == function_line), None)
    visit(tree, set())
    return read_later if tree else None
