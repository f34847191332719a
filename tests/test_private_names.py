"""Every private name of another library that the package uses must be in the list in ``zero_ext/compat.py``."""

import ast
import functools
import importlib.util
import inspect
import re
from pathlib import Path

import deepspeed
import pytest
import torch

import zero_ext
from zero_ext import compat

PACKAGE = Path(zero_ext.__file__).parent
PRIVATE = re.compile(r"_(?!zero_ext)[A-Za-z](\w*[A-Za-z0-9])?|_foreach\w+")  # a string that ends in _ is a prefix
NEEDED = [part for part in compat.NAMES if part != compat.OPTIONAL and not part.startswith("pipeline with ZeRO")]
HF = ("transformers", "accelerate", "peft", "trl")
LIBRARIES = ("deepspeed", "torch", *HF)
STRING_METHODS = {"startswith", "endswith", "removeprefix", "removesuffix", "replace"}
STANDARD_LIBRARY = {"_getframe", "_current_frames", "_current_exceptions", "_exit", "_collections"}
STANDARD_LIBRARY |= {"_replace", "_make", "_asdict", "_fields"}  # of named tuples


def is_ours(kind):
    return kind.__module__.partition(".")[0] == "zero_ext"


def words_in(text):
    return set(re.findall(r"(?<![\w])_[A-Za-z]\w*", text))


@functools.cache
def words_of(package):
    """Transformers' thousands of models are left out."""
    files = Path(importlib.util.find_spec(package).origin).parent.rglob("*.py")
    return set().union(*(words_in(file.read_text(errors="replace")) for file in files if "models" not in file.parts))


@functools.cache
def attributes_of(kind):
    try:
        source = inspect.getsource(kind)
    except (OSError, TypeError):
        source = ""
    return {*vars(kind), *re.findall(r"self\.(_\w+)", source)}


def inherited(kind):
    """The names that ``kind`` or a subclass gets from a library. A mixin has no such base of its own."""
    bases = [base for base in kind.__mro__ if base.__module__.partition(".")[0] in LIBRARIES]
    below = [inherited(subclass) for subclass in type.__subclasses__(kind) if is_ours(subclass)]
    return set().union(*map(attributes_of, bases), *below)


def definitions(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_self(node.value):
            yield node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "vars(self).update":
            yield from (keyword.arg for keyword in node.keywords)


def is_self(node):
    return isinstance(node, ast.Name) and node.id in ("self", "cls")


def uses(node, from_bases, module):
    """Each name that may be someone else's, with its line, and whether a base class is known to have it."""
    if isinstance(node, ast.ClassDef) and isinstance(kind := getattr(module, node.name, None), type):
        from_bases = inherited(kind)
        methods = [each for each in node.body if isinstance(each, ast.FunctionDef)]
        yield from ((each.name, each.lineno, True) for each in methods if each.name in from_bases)
    elif isinstance(node, ast.Attribute):
        yield node.attr, node.lineno, is_self(node.value) and node.attr in from_bases
    elif isinstance(node, ast.ImportFrom | ast.Import):
        for path in (f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".") for alias in node.names):
            if path.partition(".")[0] in LIBRARIES:
                yield from ((part, node.lineno, True) for part in path.split("."))
    elif isinstance(node, ast.keyword) and node.arg:
        yield node.arg, node.lineno, False
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value, node.lineno, False
    elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") in STRING_METHODS:
        yield from uses(node.func, from_bases, module)
        return
    elif isinstance(node, ast.JoinedStr):
        for value in node.values:
            yield from uses(value, from_bases, module) if isinstance(value, ast.FormattedValue) else ()
        return
    for child in ast.iter_child_nodes(node):
        if not (isinstance(child, ast.Assign) and ast.unparse(child.targets[0]) == "__slots__"):
            yield from uses(child, from_bases, module)


def foreign_names(tree, module, ours, libraries):
    bases = {base for kind in vars(module).values() if isinstance(kind, type) for base in kind.__mro__}
    own = set(definitions(tree)).union(*(vars(base) for base in bases if is_ours(base)))
    of_torch = {*dir(torch.nn.Module()), *dir(torch.Tensor), *dir(torch), *dir(torch._C)}
    for name, line, certain in uses(tree, set(), module):
        if not PRIVATE.fullmatch(name) or name in STANDARD_LIBRARY:
            continue
        known = name in of_torch or any(name in words_of(library) for library in libraries)
        if certain or (name not in own and (known or name not in ours)):
            yield name, line


@functools.cache
def used_names():
    files = {
        path: importlib.import_module(
            ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
        )
        for path in sorted(PACKAGE.rglob("*.py"))
        if path.name != "compat.py"
    }
    trees = {path: ast.parse(path.read_text()) for path in files}
    ours = {name for tree in trees.values() for name in definitions(tree)}
    used = {}
    for path, module in files.items():
        libraries = ("deepspeed", *HF) if "hf" in path.relative_to(PACKAGE).parts else ("deepspeed",)
        for name, line in foreign_names(trees[path], module, ours, libraries):
            used.setdefault(name, f"{path.relative_to(PACKAGE.parent)}:{line}")
    return used


def listed_names():
    return {word for part in compat.NAMES for name in compat.names_of(part) for word in re.split("[.:]", name)}


def test_every_private_name_that_is_used_is_listed():
    pytest.importorskip("trl")
    unlisted = [f"  {name}, used at {place}" for name, place in used_names().items() if name not in listed_names()]
    assert not unlisted, (
        "Add these to NAMES in zero_ext/compat.py: under the part that needs them (or OPTIONAL, if the code copes "
        'without), in the string of their owner, which is written "package.module:Class" or "package.module".\n'
        + "\n".join(unlisted)
    )


def test_nothing_is_listed_that_is_no_longer_used():
    source = "".join(path.read_text() for path in PACKAGE.rglob("*.py") if path.name != "compat.py")
    names = {
        name.rpartition(":")[2].rpartition(".")[2]
        for part in (*NEEDED, compat.OPTIONAL)
        for name in compat.names_of(part)
    }
    assert not names - set(re.findall(r"\w+", source)), "remove these from NAMES in zero_ext/compat.py"


def test_the_search_sees_each_way_of_using_a_name():
    class Engine(deepspeed.PipelineEngine):
        pass

    source = """
from torch.utils._pytree import tree_map
class Engine(Base):
    def _take_model_step(self):
        self._mine = self._force_grad_boundary, optimizer._get_norm_groups, self._mine, other._mine
        overridden(optimizer, _model_parallel_all_reduce=getattr(param, "_z3_optimizer"))
"""
    module = type("module", (), {"Engine": Engine})
    found = {name for name, _ in foreign_names(ast.parse(source), module, set(), [])}
    assert found == words_in(source) - {"_mine"}


def test_the_search_sees_the_names_of_transformers_peft_and_trl():
    class Trainer(pytest.importorskip("trl").SFTTrainer):
        pass

    source = """
from peft.utils.other import _get_submodules
class Trainer(Base):
    def _prepare_dataset(self):
        self._train_batch_size = model._tied_weights_keys, layer._disable_adapters
"""
    module = type("module", (), {"Trainer": Trainer})
    found = {name for name, _ in foreign_names(ast.parse(source), module, words_in(source), HF)}
    assert found == words_in(source)


def unguarded(node, names):
    """The reads of ``names`` that would raise on a release that lacks them."""
    if isinstance(node, ast.If | ast.IfExp):
        names = names - words_in(" ".join(re.findall(r"hasattr\(.*?'\)", ast.unparse(node.test))))
    elif isinstance(node, ast.BoolOp) and isinstance(node.op, ast.Or) and "getattr(" in ast.unparse(node.values[0]):
        node = node.values[0]  # the others stand in for a public name that the release lacks
    if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load) and node.attr in names:
        yield node.attr, node.lineno
    elif isinstance(node, ast.Call) and re.fullmatch(r"getattr|.*\.wrap", ast.unparse(node.func)):
        has_default = len(node.args) == 3 and isinstance(node.func, ast.Name)
        if not has_default and (name := getattr(node.args[1], "value", None)) in names:
            yield name, node.lineno
    for child in ast.iter_child_nodes(node):
        yield from unguarded(child, names)


def test_optional_names_are_guarded_wherever_they_are_read():
    optional = {re.split("[.:]", name)[-1] for name in compat.names_of(compat.OPTIONAL)}
    source = """
a._x(), getattr(a, "_x"), patches.wrap(a, "_x", wrapper)
a._x = getattr(a, "_x", None)
if hasattr(a, "_x"):
    a._x(), a._y
"""
    assert list(unguarded(ast.parse(source), {"_x", "_y"})) == [("_x", 2)] * 3 + [("_y", 5)]
    for path in PACKAGE.rglob("*.py"):
        tree = ast.parse(path.read_text())
        assert list(unguarded(tree, optional - set(definitions(tree)))) == [], path


@pytest.mark.hf_releases
@pytest.mark.quick
def test_the_installed_releases_have_the_listed_names():
    assert [name for part in NEEDED for name in compat.names_of(part) if not compat.has(name)] == []
    assert not compat.has("deepspeed.runtime.engine:DeepSpeedEngine._absent")
