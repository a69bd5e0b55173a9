"""Small models that do the awkward things which real ones do."""

import functools
import itertools

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from snugfit import CheckpointModule


def checkpoint_children(model, class_name):
    for module in model.modules():
        if type(module).__name__ == class_name:
            module.forward = functools.partial(checkpoint, module.forward, use_reentrant=False)


def mlp(*widths, between=nn.ReLU):
    layers = [layer for a, b in itertools.pairwise(widths) for layer in (nn.Linear(a, b), between())]
    return nn.Sequential(*layers[:-1])


class TransformerEncoder(CheckpointModule):
    def __init__(self, checkpoint):
        super().__init__(checkpoint)
        layer = nn.TransformerEncoderLayer(16, 4, 32, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)

    def forward(self, x):
        return self.encoder(x)


class CalledTwice(CheckpointModule):
    def __init__(self, checkpoint):
        super().__init__(checkpoint)
        self.fc1, self.fc2, self.fc3 = nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 5)
        self.layers = [self.fc1, self.fc2, self.fc1, self.fc2, self.fc3]

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


class _BiasOnly(CheckpointModule):
    def __init__(self, checkpoint):
        super().__init__(checkpoint)
        self.bias = nn.Parameter(torch.randn(5))

    def forward(self, x, weight):
        return functional.linear(x, weight, self.bias).tanh()


class WeightPassedIn(nn.Module):
    def __init__(self, checkpoint):
        super().__init__()
        self.fc, self.child = nn.Linear(5, 5), _BiasOnly(checkpoint)

    def forward(self, x):
        return self.child(self.child(self.fc(x), self.fc.weight), self.fc.weight.t())


class ParameterOnParent(CheckpointModule):
    def __init__(self, checkpoint):
        super().__init__(checkpoint)
        self.first, self.last = nn.Linear(5, 7), nn.Linear(7, 5)
        self.mixing, self.temperature = nn.Parameter(torch.randn(7, 7) / 3), nn.Parameter(torch.tensor(1.5))

    def forward(self, x):
        return self.last((self.first(x) @ self.mixing).relu()) / self.temperature


class UnusedParameters(CheckpointModule):
    def __init__(self, checkpoint):
        super().__init__(checkpoint)
        self.used, self.discarded, self.idle = mlp(5, 6, 5), nn.Linear(5, 5), nn.Linear(5, 5)

    def forward(self, x):
        self.discarded(x)
        return self.used(x)


class InPlace(CheckpointModule):
    def __init__(self, checkpoint):
        super().__init__(checkpoint)
        self.first, self.last = nn.Linear(8, 8), nn.Linear(8, 5)

    def forward(self, x):
        hidden = self.first(x)
        hidden += x
        hidden[:, :3] *= 2
        hidden[:, 7] = 1
        hidden.view(-1, 2, 4)[:, 1].add_(x[:, :4])
        return self.last(hidden.relu_())


class _Convolution(CheckpointModule):
    def __init__(self, checkpoint, inputs, outputs, norm):
        super().__init__(checkpoint)
        self.layers = nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), norm(outputs), nn.SiLU())

    def forward(self, x):
        return self.layers(x)


class UNet(nn.Module):
    def __init__(self, checkpoint):
        super().__init__()
        block = functools.partial(_Convolution, checkpoint, norm=functools.partial(nn.GroupNorm, 2))
        self.down = nn.ModuleList([block(3, 4), block(4, 8)])
        self.bottom, self.widen = block(8, 8), nn.ConvTranspose2d(8, 8, 2, stride=2)
        self.up, self.out = nn.ModuleList([block(16, 4), block(8, 4)]), nn.Conv2d(4, 3, 1)

    def forward(self, x):
        outer = self.down[0](x)
        inner = self.down[1](functional.max_pool2d(outer, 2))
        x = self.widen(self.bottom(functional.avg_pool2d(inner, 2)))
        x = functional.interpolate(self.up[0](torch.cat([x, inner], 1)), scale_factor=2)
        return self.out(self.up[1](torch.cat([x, outer], 1)))


class DenseNet(nn.Module):
    def __init__(self, checkpoint, layers=4, growth=4):
        super().__init__()
        widths = [3 + growth * index for index in range(layers + 1)]
        self.layers = nn.ModuleList(_Convolution(checkpoint, width, growth, nn.BatchNorm2d) for width in widths[:-1])
        self.head = nn.Linear(widths[-1], 5)

    def forward(self, x):
        features = [x]
        for layer in self.layers:
            features.append(layer(torch.cat(features, 1)))
        return self.head(torch.cat(features, 1).mean((2, 3)))


class Recurrent(CheckpointModule):
    def __init__(self, checkpoint):
        super().__init__(checkpoint)
        self.lstm, self.out = nn.LSTM(16, 8, batch_first=True), nn.Linear(8, 16)

    def forward(self, x):
        return self.out(self.lstm(x)[0])


class Experts(CheckpointModule):
    """Each token takes a weighted sum of its two best experts."""

    def __init__(self, checkpoint):
        super().__init__(checkpoint)
        self.router = nn.Linear(16, 4)
        self.experts = nn.ModuleList(mlp(16, 24, 16, between=nn.GELU) for _ in range(4))

    def forward(self, x):
        scores, chosen = self.router(x).topk(2)
        gates = x.new_zeros(*x.shape[:-1], 4).scatter(-1, chosen, scores.softmax(-1))
        return x + sum(
            gate.unsqueeze(-1) * expert(x) for gate, expert in zip(gates.unbind(-1), self.experts, strict=True)
        )


class TinyWords(nn.Module):
    """A language model whose vocabulary is most of its weights."""

    def __init__(self, words=64, layers=3, is_tied=False, dropout=0.0):
        super().__init__()
        self.table, self.head = nn.Embedding(words, 16, padding_idx=1), nn.Linear(16, words)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Dropout(dropout), nn.LayerNorm(16)) for _ in range(layers)
        )
        if is_tied:
            self.head.weight = self.table.weight

    def forward(self, words):
        states = self.table(words)
        for layer in self.layers:
            states = states + layer(states)
        return self.head(states)


def next_word_loss(model, words, labels):
    return nn.functional.cross_entropy(model(words).flatten(0, 1), labels.flatten())


def word_batches(words=64, rows=4):
    """The first is the largest."""
    shapes = (rows, 12), (rows, 7), (rows - 1, 12)
    return [{name: torch.randint(words, shape) for name in ("words", "labels")} for shape in shapes]
