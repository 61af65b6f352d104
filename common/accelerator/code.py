"""A run's code: the syntax trees of the script and of the user's own modules. Comments and layout do not count."""

import ast
import functools
import hashlib
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

SCRIPT = "__main__"
OUR_PACKAGE = Path(__file__).parents[__name__.count(".") - 1]  # `common`, or a copy of the accelerator
STANDARD_LIBRARY = os.path.dirname(ast.__file__)  # under Homebrew, sysconfig gives another path to it
LIBRARY_FOLDERS = (f"{OUR_PACKAGE}{os.sep}", f"{STANDARD_LIBRARY}{os.sep}", "<frozen")
NOT_LAZY = "is_lazy", 0  # every import has this field from Python 3.15 on
GENERATED = "torch._inductor."  # how the modules that torch.compile writes into its cache are named

Code = dict[str, dict[str, Any]]  # by module: its path from the script's folder, its digest, and each flag's digest


@functools.cache
def is_own_file(file: str) -> bool:
    return not (file.startswith(LIBRARY_FOLDERS) or f"-packages{os.sep}" in file)


def own_modules() -> dict[str, ModuleType]:
    modules = sys.modules.copy()
    return own_among(tuple(modules), tuple(map(id, modules.values())))


@functools.lru_cache(1)
def own_among(names: tuple[str, ...], _ids: tuple[int, ...]) -> dict[str, ModuleType]:
    """There are thousands, and they seldom change."""
    found = {}
    for name in names:
        module: Any = None if name.startswith(GENERATED) else sys.modules.get(name)
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and file.endswith(".py") and is_own_file(file) and os.path.isfile(file):
            found[name] = module
    return found


def sources(script: Path) -> dict[str, tuple[str, bytes]]:
    """By module: its path from the script's folder, and its text."""
    found = {SCRIPT: (script.name, script.read_bytes())} if script.is_file() else {}
    for name, module in own_modules().items():
        file = str(module.__file__)
        is_script = os.path.abspath(file) == str(script)
        if is_script or not name.startswith(("common.", "__")):
            found[SCRIPT if is_script else name] = os.path.relpath(file, script.parent), text_of(module)
    return found


def text_of(module: ModuleType) -> bytes:
    """As it was first read, since a file may be edited while its module runs. A reload brings a new spec."""
    read = vars(module).get("__first_read__")
    if not read or read[0] is not module.__spec__:
        read = vars(module)["__first_read__"] = module.__spec__, Path(str(module.__file__)).read_bytes()
    return read[1]


def describe(script: Path) -> Code:
    return {name: {"path": path} | digests(text) for name, (path, text) in sources(script).items()}


@functools.cache
def digests(text: bytes, skipped_field: tuple[str, int] | None = NOT_LAZY) -> dict[str, Any]:
    """The lines that declare flags stand apart, since adding one changes no run."""
    flags: dict[str, str] = {}

    def outline(node: Any) -> Any:
        """Without empty fields, which each version of Python has others of."""
        if isinstance(node, ast.Constant):
            return repr(node.value)
        if isinstance(node, ast.JoinedStr):  # some versions leave empty pieces in it
            node.values = [each for each in node.values if getattr(each, "value", None) != ""]
        if isinstance(node, list):
            return [each for each in map(outline, node) if each is not None] or None
        if not isinstance(node, ast.AST):
            return node
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):  # a docstring
            return None
        if isinstance(node, ast.Expr) and (name := declared_flag(node.value)):
            call: Any = node.value
            call.keywords = [each for each in call.keywords if each.arg != "help"]
            flags[name] = digest([flags.get(name), outline(call)])
            return None
        fields = ((name, outline(value)) for name, value in ast.iter_fields(node) if (name, value) != skipped_field)
        return type(node).__name__, [field for field in fields if field[1] is not None]

    try:
        return {"digest": digest(outline(ast.parse(text))), "flags": flags}
    except (SyntaxError, ValueError):
        return {"digest": digest(text), "flags": {}}


def declared_flags(modules: Code) -> set[str]:
    return {name for module in modules.values() for name in module["flags"]}


def declared_flag(node: ast.expr) -> str | None:
    if not isinstance(node, ast.Call) or not ast.unparse(node.func).endswith(("add_argument", "flag", "add")):
        return None
    texts = [str(each.value) for each in node.args if isinstance(each, ast.Constant)]
    return next((text[2:].replace("-", "_") for text in texts if text.startswith("--")), None)


def digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def as_now(before: Code, script: Path) -> Code:
    """Those modules as they are now, without the flags that they have gained.

    One that is imported only later in the run is looked for where it was.
    """
    imported = describe(script)
    found = {}
    for name, theirs in before.items():
        file = script.parent / theirs["path"]
        if ours := imported.get(name) or file.is_file() and digests(file.read_bytes()):
            flags = {flag: ours["flags"].get(flag) for flag in theirs["flags"]}
            found[name] = theirs | {"digest": ours["digest"], "flags": flags}
            if ours["digest"] != theirs["digest"] and file.is_file() and has_earlier_digest(file, theirs["digest"]):
                found[name]["digest"] = theirs["digest"]
    return found


def has_earlier_digest(file: Path, stored: str) -> bool:
    """On Python 3.15, runs of version 0.2.0 counted that field too."""
    return digests(file.read_bytes(), skipped_field=None)["digest"] == stored


def edited(before: Code, script: Path) -> list[str]:
    return [module["path"] for name, module in as_now(before, script).items() if module != before[name]]
