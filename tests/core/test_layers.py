"""The accelerator's parts are layers: each imports only those below it."""

import ast
import importlib.util

from helpers import ROOT

LAYERS = """
errors console files secrets code observer settings formats
processes saving batches steps display record run arguments accelerator
""".split()


def imports_of(file):
    package = ".".join(file.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{each.name}".split(".")[2] for each in node.names)


def test_no_part_imports_one_above_it():
    package = ROOT / "common/accelerator"
    upwards = []
    for file in set(package.rglob("*.py")) - {package / "__init__.py"}:
        layer = LAYERS.index(file.relative_to(package).parts[0].removesuffix(".py"))
        upwards += [(file.name, name) for name in imports_of(file) if LAYERS.index(name) > layer]
    assert not upwards
