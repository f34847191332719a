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


def test_suspended_wrappers_leave_nothing_and_come_back_as_they_were():
    for owner, call in itertools.islice(owners(), 2):
        before, patches = dict(vars(owner)), Patches()
        patches.wrap(owner, "run", tagged("ours"))
        wrapped = dict(vars(owner))
        for _ in range(2):
            patches.suspend()
            assert (call(), dict(vars(owner))) == ("stock", before)
            assert patches.resume()
            assert (call(), dict(vars(owner))) == ("ours(stock)", wrapped)
        patches.suspend()
        patches.undo()
        assert not patches.resume()
        assert dict(vars(owner)) == before


@pytest.mark.parametrize("moment", ["before", "after"])
def test_wrappers_are_not_resumed_over_what_someone_else_patched_around_their_suspension(moment):
    for owner, call in owners():
        ours, theirs, before = Patches(), Patches(), dict(vars(owner))
        ours.wrap(owner, "run", tagged("ours"))
        if moment == "after":
            ours.suspend()
        theirs.wrap(owner, "run", tagged("theirs"))
        if moment == "before":
            ours.suspend()
        assert not ours.resume()
        assert call() == "theirs(stock)"
        theirs.undo()
        assert dict(vars(owner)) == before


def test_a_wrapper_of_an_inherited_method_is_not_resumed():
    _, _, (child, call), _ = owners()
    patches = Patches()
    patches.wrap(child, "run", tagged("ours"))
    patches.suspend()
    child.__base__.run = lambda self: "newer"
    assert not patches.resume()
    assert call() == "newer"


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
