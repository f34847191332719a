"""Finds a model's lists of repeated layers, and deals the layers to the stages."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from torch import nn

from zero_ext.errors import ConfigError
from zero_ext.wording import listed

_LISTS = (nn.ModuleList, nn.Sequential)
_SMALLEST_SHARE = 0.01  # of the model's weights. A lighter list is not worth a round.
_NAME_THEM = 'Name them in zero_ext.pipeline.layers, as in "layers": ["encoder.blocks"].'


@dataclass(eq=False)
class Stack:
    """``caller`` is the module whose ``forward`` goes through the layers."""

    number: int
    name: str
    caller: nn.Module
    modules: list[nn.Module]
    layers: list["Layer"] = field(default_factory=list)

    @property
    def size(self) -> int:
        return sum(map(size_of, self.modules))


@dataclass(eq=False)
class Layer:
    """``number`` counts through all stacks. The layers of one ``chunk`` are neighbours on one owner."""

    number: int
    name: str
    module: nn.Module
    stack: Stack
    chunk: int
    owner: int


def size_of(module: nn.Module) -> int:
    return sum(getattr(weight, "ds_numel", weight.numel()) for weight in module.parameters())


def find_stacks(model: nn.Module, names: Sequence[str] | None) -> list[Stack]:
    lists = _found_lists(model) if names is None else [_named_list(model, name) for name in names]
    stacks: list[Stack] = []
    taken: set[nn.Module] = set()
    for name, container in lists:
        modules = [module for module in dict.fromkeys(container.children()) if size_of(module) and _is_called(module)]
        if not taken.isdisjoint(container.modules()) and names is not None:
            raise ConfigError(f"zero_ext.pipeline.layers names {name} twice, or together with a list around it.")
        if modules := [module for module in modules if module not in taken]:
            stacks.append(Stack(len(stacks), name, _caller_of(model, name), modules))
            taken.update(container.modules())
    if not stacks:
        raise ConfigError(
            f"zero_ext.pipeline.stages finds no list of repeated layers in this {type(model).__name__} that holds "
            f"{_SMALLEST_SHARE:.0%} of its weights or more. {_NAME_THEM}"
        )
    return stacks


def deal(stacks: Sequence[Stack], chunks: Sequence[int], stages: int) -> list[Layer]:
    """``chunks`` has the number of layers in each. They go to the stages in turn."""
    chunk_of = (chunk for chunk, count in enumerate(chunks) for _ in range(count))
    layers: list[Layer] = []
    for stack in stacks:
        for position, module in enumerate(stack.modules):
            chunk = next(chunk_of)
            name = f"{stack.name}.{position}".removeprefix(".")
            layers.append(Layer(len(layers), name, module, stack, chunk, chunk % stages))
            stack.layers.append(layers[-1])
    return layers


def enclosing_modules(model: nn.Module, name: str) -> list[nn.Module]:
    """Those whose ``forward`` may lead to the list of that name, from the model down."""
    steps = name.split(".") if name else []
    path = [model.get_submodule(".".join(steps[:depth])) for depth in range(len(steps) + 1)]
    return [module for module in path if _is_called(module)]


def _is_called(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _caller_of(model: nn.Module, name: str) -> nn.Module:
    enclosing = enclosing_modules(model, name)
    return enclosing[-1] if enclosing else model


def _named_list(model: nn.Module, name: str) -> tuple[str, nn.Module]:
    """A wrapper, such as PEFT's, may have put more steps in front of the name."""
    found = [(path, module) for path, module in model.named_modules() if f".{path}".endswith(f".{name}")]
    exact = [(path, module) for path, module in found if path == name]
    if len(found) != 1 and not exact:
        lists = [path for path, module in model.named_modules() if isinstance(module, _LISTS)]
        problem = f"fits several modules: {listed(path for path, _ in found)}" if found else "is no module of the model"
        raise ConfigError(f"zero_ext.pipeline.layers: {name!r} {problem}. Its lists are {listed(lists) or 'none'}.")
    return (exact or found)[0]


def _found_lists(model: nn.Module) -> list[tuple[str, nn.Module]]:
    smallest = size_of(model) * _SMALLEST_SHARE
    return [(name, found) for name, found in _lists_in(model, "") if size_of(found) >= smallest]


def _lists_in(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    """The outermost ones, unless one only groups whole models or further lists."""
    inner = list(
        itertools.chain.from_iterable(
            _lists_in(child, f"{name}.{key}".removeprefix(".")) for key, child in module.named_children()
        )
    )
    if _is_repeated(module) and not _only_groups(module, inner):
        yield name, module
    else:
        yield from inner


def _is_repeated(module: nn.Module) -> bool:
    if not isinstance(module, _LISTS):
        return False
    layers = [child for child in module.children() if size_of(child)]
    if not layers or not all(map(_is_called, layers)):
        return False
    is_block = all(next(layer.children(), None) is not None for layer in layers)
    repeats = max(Counter(map(type, layers)).values())
    return (isinstance(module, nn.ModuleList) and is_block) or repeats >= (2 if is_block else 3)


def _only_groups(module: nn.Module, inner: list[tuple[str, nn.Module]]) -> bool:
    """As for the stages of a Swin, or an actor and a critic. The lists of a layer's experts are no such thing."""
    blocks = [found for name, found in inner if "expert" not in name.lower() and _has_like_blocks(found)]
    return sum(map(size_of, blocks)) > size_of(module) / 2


def _has_like_blocks(container: nn.Module) -> bool:
    children = list(container.children())
    forms = {tuple(name for name, _ in child.named_parameters()) for child in children[1:]}
    is_deep = all(any(next(part.children(), None) is not None for part in child.children()) for child in children)
    return len(children) > 1 and len(forms) == 1 and len(set(map(type, children))) == 1 and is_deep
