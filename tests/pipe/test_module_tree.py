"""The quick walks do what torch's own do."""

import torch
from torch import nn

from zero_ext.pipe.module_tree import ModuleTree


class FrozenNorm(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[0].eval()
        return self


def test_training_mode_reaches_every_module_and_a_users_own_method_runs():
    tree, model = ModuleTree(), nn.Sequential(nn.Sequential(nn.Dropout().eval()))
    tree.set_training(model)
    assert model[0][0].training
    model.append(FrozenNorm(nn.BatchNorm1d(2)))
    tree.set_training(model)
    assert model[1].training and not model[1][0].training


def test_every_gradient_is_cleared():
    shared = nn.Linear(2, 2, bias=False)
    model = nn.Sequential(shared, nn.Sequential(shared, nn.Linear(2, 2)))
    model(torch.ones(2)).sum().backward()
    model.register_module("absent", None)
    ModuleTree().clear_gradients(model)
    assert [parameter.grad for parameter in model.parameters()] == [None] * 3


def test_changes_between_steps_are_seen():
    tree, model = ModuleTree(), nn.Sequential(nn.Sequential(nn.Linear(2, 2)))
    tree.set_training(model)
    model[0][0] = nn.Linear(2, 2).eval()
    tree.set_training(model)
    assert model[0][0].training

    model[0][0].weight = nn.Parameter(torch.ones(2, 2))
    model.append(torch.jit.script(nn.Sequential(nn.Linear(2, 2))))
    model(torch.ones(2)).sum().backward()
    tree.clear_gradients(model)
    assert [parameter.grad for parameter in model.parameters()] == [None] * 4

    calls = []
    model[0].train = calls.append
    tree.set_training(model)
    assert calls == [True]
