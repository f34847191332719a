"""No module imports itself by way of others. Imports within functions and behind TYPE_CHECKING count too."""

import ast
import graphlib
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "zero_ext"


def imports_by_module(package):
    files = {}
    for file in package.rglob("*.py"):
        parts = file.relative_to(package.parent).with_suffix("").parts
        files[".".join(parts).removesuffix(".__init__")] = file
    graph = {name: set() for name in files}
    for name, file in files.items():
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                graph[name].update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{name} has a relative import"
                inner = (f"{node.module}.{alias.name}" for alias in node.names)
                graph[name].update(each if each in files else node.module for each in inner)
    return {name: imported - {name} for name, imported in graph.items()}


def test_the_package_has_no_circle():
    graphlib.TopologicalSorter(imports_by_module(PACKAGE)).prepare()


def test_a_circle_behind_type_checking_is_found(tmp_path):
    (package := tmp_path / "sample").mkdir()
    (package / "one.py").write_text("from sample import other")
    (package / "other.py").write_text("if TYPE_CHECKING:\n    from sample.one import Name")
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(imports_by_module(package)).prepare()
