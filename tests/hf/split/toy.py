"""A model that nobody has seen, as with ``trust_remote_code``. Each *quirk* is a way to move data between layers."""

import types

import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers.modeling_outputs import CausalLMOutput

from tests.hf.split.tiny_models import WORDS

WIDTH, DEPTH, LONG = 16, 4, 30
GLOBAL = {}


class ToyConfig(transformers.PretrainedConfig):
    model_type = "toy"
    quirk, vocab_size, num_hidden_layers = "", WORDS, DEPTH


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden):
        return hidden + 1

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


class ToyLayer(nn.Module):
    gradient_checkpointing = False

    def __init__(self, quirk, number, shared):
        super().__init__()
        self.quirk, self.number, self.linear = quirk, number, nn.Linear(WIDTH, WIDTH)
        self.shared = shared if quirk == "module in every layer" else None
        self.penalty = 0.0

    def forward(self, hidden, state):
        update, is_long = self.linear(hidden).tanh(), hidden.shape[1] >= LONG
        if self.shared is not None:
            update = self.shared(update)
        if self.quirk == "object that layers change":
            update = update * state.scale + sum(state.history[:1]) + state.previous
            state.history.append(update)
            state.previous, state.scale = update.sin(), state.scale * 0.7
        if self.quirk in ("loss on a module", "late read of a module") or (self.quirk == "late store" and is_long):
            self.penalty = update.square().mean()
        if self.quirk == "number in a global":
            if self.number == 0:
                GLOBAL["scale"] = 1 + 100 * update.mean().item()
            update = update * GLOBAL["scale"]
        return hidden + update


class Toy(transformers.PreTrainedModel):
    config_class = ToyConfig

    def __init__(self, quirk):
        super().__init__(ToyConfig(quirk=quirk))
        torch.manual_seed(0)
        self.quirk, self.words, shared = quirk, nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.layers = nn.ModuleList(ToyLayer(quirk, number, shared) for number in range(DEPTH))
        self.gains, self.head = nn.Parameter(torch.rand(DEPTH)), nn.Linear(WIDTH, WORDS)

    def forward(self, input_ids, labels=None, **_):
        quirk, is_long = self.quirk, input_ids.shape[1] >= LONG
        if quirk == "batch changed in place":
            labels[:, -1] = labels[:, -1].clamp(max=50) - (labels[:, -1] > 0).long()
        hidden = first = self.words(input_ids)
        if quirk == "dropout used twice":
            hidden = first = F.dropout(first, 0.5, self.training)
        state = types.SimpleNamespace(history=[], previous=0.0, scale=1.0)
        table = torch.zeros(DEPTH, *hidden.shape)
        view = first[:, :1]
        for number, layer in enumerate([*self.layers] * (2 if quirk == "loop" else 1)):
            hidden = layer(hidden, state)
            if quirk in ("skip connection", "dropout used twice"):
                hidden = hidden + first
            elif quirk == "weight between layers":
                hidden = hidden * self.gains[number]
            elif quirk == "branch on activations":
                hidden = hidden * 1.5 if hidden.sum() > 0 else hidden - hidden[hidden > 0].mean()
            elif quirk == "table written in place":
                table[number] = hidden
            elif quirk == "autograd function":
                hidden = Doubled.apply(hidden)
            elif quirk == "view changed later":
                hidden = hidden + view + (first.mul_(2) if number == DEPTH - 1 else 0) + view
        hidden = hidden + table.mean(0)
        if is_long and quirk == "late read of an activation":
            hidden = hidden + first
        if (is_long and quirk == "late read of a weight") or quirk == "weight outside its module":
            hidden = hidden + F.linear(hidden, self.words.weight[:WIDTH])
        logits = self.head(hidden.to(self.words.weight.device, self.words.weight.dtype))
        loss = None if labels is None else F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        if quirk in ("loss on a module", "late store") or (quirk == "late read of a module" and is_long):
            loss = loss + 1e-6 * sum(layer.penalty for layer in self.layers)
        return CausalLMOutput(loss=loss, logits=logits)
