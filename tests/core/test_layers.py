"""The accelerator's parts are layers: each imports only those below it."""

import ast
import graphlib
import importlib.util

from helpers import ROOT

LAYERS = """
errors console files secrets code notebook settings_files observer settings formats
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


def test_no_modules_import_each_other_in_a_circle():
    files = {".".join(file.relative_to(ROOT).with_suffix("").parts): file for file in ROOT.glob("common/**/*.py")}
    graph = {}
    for module, file in files.items():
        found = set()
        statements = ast.parse(file.read_text()).body
        run = [each for each in statements if not ast.unparse(each).startswith("if TYPE_CHECKING")]
        for node in (node for each in run for node in ast.walk(each)):
            if isinstance(node, ast.ImportFrom):
                source = importlib.util.resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
                for name in (f"{source}.{each.name}" for each in node.names):
                    found.add(next((x for x in (name, source, f"{source}.__init__") if x in files), None))
        graph[module] = found - {None, module}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(files) > 80
