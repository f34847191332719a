import itertools
import types

import pytest

from zero_ext.patching import Patches, overridden, patches_of


def tagged(tag):
    return lambda stock, *args: f"{tag}({stock(*args)})"


def owners():
    """A module, a class, a subclass that inherits the method, and an instance, each with a way to call it."""
    base = type("Base", (), {"run": lambda self: "stock"})
    child, instance, module = type("Child", (base,), {}), base(), types.ModuleType("module")
    module.run = lambda: "stock"
    yield module, lambda: module.run()
    yield base, lambda: base().run()
    yield child, lambda: child().run()
    yield instance, lambda: instance.run()


@pytest.mark.parametrize("order", list(itertools.permutations("abc")), ids="".join)
def test_wrappers_come_off_in_any_order_and_leave_nothing(order):
    for owner, call in owners():
        before, patches = dict(vars(owner)), {tag: Patches() for tag in "abc"}
        for tag in "abc":
            patches[tag].wrap(owner, "run", tagged(tag))
        for done, tag in enumerate(order):
            left = sorted(order[done:], reverse=True)
            assert call() == "".join(f"{each}(" for each in left) + "stock" + ")" * len(left)
            patches[tag].undo()
        assert dict(vars(owner)) == before


def test_what_someone_else_patched_later_stays():
    module, call = next(owners())
    patches = Patches()
    patches.wrap(module, "run", tagged("ours"))
    patches.set(module, "limit", 1)
    ours = module.run
    module.run, module.limit = lambda: f"theirs({ours()})", 2
    patches.undo()
    assert (call(), module.limit) == ("theirs(stock)", 2)


def test_a_patched_instance_hears_a_later_patch_of_its_class():
    *_, (instance, call) = owners()
    patches_of(instance).wrap(instance, "run", tagged("ours"))
    type(instance).run = lambda self: "newer"
    assert call() == "ours(newer)"


def test_an_override_ends_with_its_block():
    for owner, call in owners():
        before = dict(vars(owner))
        with pytest.raises(KeyError), overridden(owner, run=lambda *_: "ours", extra=1):
            assert call() == "ours"
            owner.extra = 2
            raise KeyError
        assert dict(vars(owner)) == before
