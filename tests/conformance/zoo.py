"""Small models and data sets as people write them. Each must train as in `plain_loop.py`.

A case has a task's hooks. Its attributes say where its mathematics differs between runs.
"""

import copy
import dataclasses
import itertools
import os
import random
import sqlite3
from collections import UserDict, deque
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy, one_hot
from torch.nn.utils import parametrizations, rnn
from torch.utils.checkpoint import checkpoint

SIZES = {"train": 40, "val": 21}


def points(split):
    x = torch.randn(SIZES[split], 4, generator=torch.Generator().manual_seed(len(split)))
    return [(row, int(row[:3].argmax())) for row in x]


def mlp(*middle):
    return nn.Sequential(nn.Linear(4, 6), *middle, nn.Tanh(), nn.Linear(6, 3))


class Layer(nn.Module):
    """A module from a function of itself and its input, with the given buffers."""

    def __init__(self, function, **buffers):
        super().__init__()
        self.function = function
        for name, value in buffers.items():
            self.register_buffer(name, value)

    def forward(self, x):
        return self.function(self, x)


class Plain:
    keys = ()
    splittable = True
    learns_batch_statistics = False
    same_in_pieces = True  # if False the plain loop has to cut its batches too; if None, it cannot
    same_on_ranks = True
    resumes = True  # False where no checkpoint can hold its state
    with_workers = True

    def load_data(self):
        return {split: self.samples(split) for split in SIZES}

    def samples(self, split):
        return points(split)

    def build_model(self):
        return mlp()

    def forward(self, model, inputs):
        return model(inputs)

    def loss(self, outputs, targets):
        return cross_entropy(outputs, targets)

    def measure(self, outputs, targets):
        return {"accuracy": outputs.argmax(1) == targets}

    # What the author of a plain loop would write by hand.

    def before_training(self, model):
        pass

    def start_epoch(self, model):
        pass

    def weight_of(self, targets):
        return self.loss_count(None, targets) if hasattr(self, "loss_count") else len(targets)


class PerBatch(Plain):
    """Its state or its random draws depend on which samples are together."""

    same_in_pieces = same_on_ranks = False


# Modes


class DropoutAndBatchNorm(PerBatch):
    learns_batch_statistics = True

    def build_model(self):
        return mlp(nn.BatchNorm1d(6), nn.Dropout(0.3))


class Adapter(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.merged = nn.Linear(6, 6).requires_grad_(False), False
        self.down, self.up = nn.Parameter(torch.randn(2, 6)), nn.Parameter(torch.zeros(6, 2))

    def train(self, mode=True):
        if mode == self.merged:
            self.base.weight.data += (self.up @ self.down).data * (-1 if mode else 1)
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return self.base(x) if self.merged else self.base(x) + x @ (self.up @ self.down).T


class AdapterThatMerges(Plain):
    def build_model(self):
        return mlp(Adapter())


class AdapterThatArrivesMerged(Plain):
    def build_model(self):
        model = mlp(Adapter())
        nn.init.normal_(model[1].up, std=0.1)
        return model.eval()


class LateNorm(nn.Module):
    """Its own train() keeps the norm layer frozen for the first `frozen_for` samples."""

    def __init__(self, frozen_for):
        super().__init__()
        self.norm, self.frozen_for = nn.BatchNorm1d(6), frozen_for
        self.register_buffer("seen", torch.tensor(0))

    def train(self, mode=True):
        super().train(mode)
        self.norm.train(mode and bool(self.seen >= self.frozen_for))
        return self

    def forward(self, x):
        self.seen += len(x) * self.training
        return self.norm(x)


class NormFrozenByTrain(PerBatch):
    def build_model(self):
        return mlp(LateNorm(10**9))


class NormReleasedByTrain(PerBatch):
    learns_batch_statistics = True  # from the third epoch on

    def build_model(self):
        return mlp(LateNorm(80).train())


class PretrainedBackbone(PerBatch):
    """It arrives in evaluation mode, and the textbook's train() ends that."""

    learns_batch_statistics = True

    def build_model(self):
        return mlp(nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout()).eval())


class BackboneLeftInEval(Plain):
    keys, build_model = ["train.keep_eval_modes=true"], PretrainedBackbone.build_model

    def start_epoch(self, model):
        model[1].eval()


class AdapterInsideFrozenBackbone(Plain):
    keys = ["train.keep_eval_modes=true"]

    def build_model(self):
        backbone = nn.Sequential(nn.BatchNorm1d(6)).requires_grad_(False).eval()
        return mlp(backbone.append(Adapter()))

    def start_epoch(self, model):
        model[1].eval()[1].train()


class EpochsCountedByTrain(Plain):
    class Annealed(nn.Module):
        epochs = 0

        def train(self, mode=True):
            self.epochs += mode
            return super().train(mode)

        def forward(self, x):
            return x / self.epochs

    def build_model(self):
        return mlp(self.Annealed())


# Layers that are frozen or thawed on the way


class Thawing(nn.Module):
    def __init__(self, trainable, changes):
        super().__init__()
        self.layer, self.changes = nn.Linear(6, 6).requires_grad_(trainable), changes
        self.register_buffer("passes", torch.tensor(0))

    def forward(self, x):
        self.passes += self.training
        if self.training and int(self.passes) in self.changes:
            self.layer.requires_grad_(self.changes[int(self.passes)])
        return self.layer(x)


class ThawedOnce(Plain):
    same_in_pieces = False

    def build_model(self):
        return mlp(Thawing(False, {4: True}))


class FrozenAndThawedAgain(ThawedOnce):
    def build_model(self):
        return mlp(Thawing(True, {3: False, 12: True}))


class FrozenBackboneWithNorm(Plain):
    def build_model(self):
        backbone = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout())
        return mlp(backbone.requires_grad_(False).eval())

    def start_epoch(self, model):
        model[1].eval()


class FrozenForGood(Plain):
    def build_model(self):
        model = mlp(nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6)).requires_grad_(False).eval())
        model.mask = nn.Parameter(torch.tensor([0, -torch.inf]), requires_grad=False)
        model.codes = nn.Parameter(torch.arange(3), requires_grad=False)
        return model


# State that a forward pass changes


class SpectralNorm(Plain):
    same_in_pieces = False

    def build_model(self):
        return mlp(parametrizations.spectral_norm(nn.Linear(6, 6)))


class OldSpectralNorm(SpectralNorm):
    def build_model(self):
        return mlp(nn.utils.spectral_norm(nn.Linear(6, 6)))


def quantize(codes, x, training):
    nearest = torch.cdist(x, codes).argmin(1)
    chosen = codes.detach()[nearest]
    if training:
        codes.data.mul_(0.9).add_(one_hot(nearest, len(codes)).float().T @ x.detach(), alpha=0.05)
    return x + 0.5 * (chosen - x).detach()


class CodebookInBuffer(PerBatch):
    def build_model(self):
        return mlp(Layer(lambda m, x: quantize(m.codes, x, m.training), codes=torch.randn(5, 6)))


class CodebookInParameter(PerBatch):
    def build_model(self):
        layer = Layer(lambda m, x: quantize(m.codes.weight, x, m.training))
        layer.codes = nn.Embedding(5, 6)
        return mlp(layer)


class BufferAssignedAnew(PerBatch):
    def build_model(self):
        def centre(module, x):
            if module.training:
                module.mean = 0.9 * module.mean + 0.1 * x.detach().mean(0)
            return x - module.mean

        return mlp(Layer(centre, mean=torch.zeros(6)))


class MomentumEncoder(Plain):
    same_in_pieces = False

    def build_model(self):
        def both(module, x):
            for slow, fast in zip(module.slow.parameters(), module.fast.parameters(), strict=True):
                slow.data = (slow.data + fast.data) / 2 if module.training else slow.data
            return module.fast(x) + module.slow(x)

        layer = Layer(both)
        layer.fast = nn.Linear(6, 6)
        layer.slow = copy.deepcopy(layer.fast).requires_grad_(False)
        return mlp(layer)


class EmbeddingWithMaxNorm(PerBatch):
    def build_model(self):
        layer = Layer(lambda m, x: x + m.table(x.argmax(1)))
        layer.table = nn.Embedding(6, 6, max_norm=0.5)
        return mlp(layer)


class CounterOnModule(Plain):
    same_in_pieces = False

    def build_model(self):
        def warm_up(module, x):
            module.passes += module.training
            return x * min(1, module.passes / 20)

        layer = Layer(warm_up)
        layer.passes = 0
        return mlp(layer)


class CounterOnTask(CounterOnModule):
    passes = 0

    def build_model(self):
        return mlp()

    def forward(self, model, inputs):
        self.passes += model.training
        return model(inputs) * min(1, self.passes / 20)


class HistoryInContainers(PerBatch):
    def build_model(self):
        def centre(module, x):
            if module.training:
                module.means.append(x.detach().mean(0))
                module.seen["rows"] += len(x)
            return x - sum(module.means) / module.seen["rows"]

        layer = Layer(centre)
        layer.means, layer.seen = deque([torch.zeros(6)], 3), {"rows": 1}
        return mlp(layer)


class CounterOfEveryCall(PerBatch):
    """Even an evaluation before training would show, and no copy of attributes would undo it."""

    resumes, same_in_pieces = False, None

    def build_model(self):
        self.calls, self.noise = itertools.count(), torch.Generator().manual_seed(1)
        return mlp()

    def forward(self, model, inputs):
        return model(inputs + torch.randn(4, generator=self.noise) / 9) + next(self.calls) / 9


class LossWithState(PerBatch):
    learns_batch_statistics = True

    def build_model(self):
        self.norm = nn.BatchNorm1d(3, affine=False)
        return mlp()

    def loss(self, outputs, targets):
        self.norm(outputs.detach())
        return cross_entropy(outputs - self.norm.running_mean, targets)


# Structure


class TiedWeights(Plain):
    def build_model(self):
        shared = nn.Linear(6, 6)
        return mlp(shared, nn.Tanh(), shared)


class ScriptedSubmodule(PerBatch):
    learns_batch_statistics = True

    def build_model(self):
        return mlp(torch.jit.script(nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6))))


class WeightNorm(Plain):
    def build_model(self):
        return mlp(parametrizations.weight_norm(nn.Linear(6, 6)))


class ActivationCheckpointing(Plain):
    def build_model(self):
        layer = Layer(lambda m, x: checkpoint(m.inner, x, use_reentrant=False))
        layer.inner = nn.Linear(6, 6)
        return mlp(layer)


class RandomExpert(PerBatch):
    def build_model(self):
        layer = Layer(lambda m, x: m.experts[random.randrange(4) if m.training else 0](x))
        layer.experts = nn.ModuleList(nn.Linear(6, 6) for _ in range(4))
        return mlp(layer)


class LazyWeights(Plain):
    def build_model(self):
        return mlp(nn.LazyLinear(6))

    def before_training(self, model):
        model.eval()(torch.zeros(2, 4))


class LazyBuffers(PerBatch):
    learns_batch_statistics = True

    def build_model(self):
        return mlp(nn.LazyBatchNorm1d(affine=False))


# Losses


class MeanOverTokens(Plain):
    reduction, shortest = "mean", 1

    def samples(self, split):
        draws = random.Random(split)
        lengths = [draws.choice([self.shortest] * 3 + [2, 12]) for _ in range(SIZES[split])]
        tokens = [torch.tensor([draws.randrange(9) for _ in range(n + 1)]) for n in lengths]
        return [(x, torch.cat([torch.tensor([-100]), x[1:] % 3])) for x in tokens]

    def collate(self, samples):
        x, y = zip(*samples, strict=True)
        return rnn.pad_sequence(x, True), rnn.pad_sequence(y, True, -100)

    def build_model(self):
        return nn.Sequential(nn.Embedding(9, 4), mlp())

    def loss(self, outputs, targets):
        return cross_entropy(outputs.transpose(1, 2), targets, reduction=self.reduction)

    def loss_count(self, inputs, targets):
        return (targets != -100).sum()

    def measure(self, outputs, targets):
        return {"accuracy": (outputs.argmax(2) == targets)[targets != -100]}


class UnreducedOverTokens(MeanOverTokens):
    reduction = "none"


class PiecesWithoutTokens(MeanOverTokens):
    shortest = 0


class ClassWeights(Plain):
    weights = torch.tensor([0.2, 1.0, 3.0])

    def loss(self, outputs, targets):
        return cross_entropy(outputs, targets, self.weights)

    def loss_count(self, inputs, targets):
        return self.weights[targets].sum()


class Contrastive(PerBatch):
    splittable, same_in_pieces = False, None

    def loss(self, outputs, targets):
        return cross_entropy(outputs @ outputs.T, torch.arange(len(outputs)))


class NoiseInEvaluation(PerBatch):
    same_in_pieces = None  # each piece draws its own noise, in evaluation too

    def build_model(self):
        return mlp(Layer(lambda _, x: x + torch.randn_like(x)))


class OutputsWithScalar(Plain):
    def forward(self, model, inputs):
        logits = model(inputs)
        return {"logits": logits, "penalty": logits.square().mean()}

    def loss(self, outputs, targets):
        return cross_entropy(outputs["logits"], targets) + outputs["penalty"]

    def measure(self, outputs, targets):
        return super().measure(outputs["logits"], targets)


# Data sets


class Records:
    """Samples from a function of the data set and an index."""

    def __init__(self, split, read):
        self.split, self.points, self.read = split, points(split), read

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        return self.read(self, index), self.points[index][1]


class RandomAugmentation(Plain):
    def samples(self, split):
        def shaken(records, index):
            return records.points[index][0] + random.random() * np.random.rand() * torch.rand(4)

        return Records(split, shaken)


class FileOpenedOnFirstUse(Plain):
    width = 2**14  # a record is larger than the reader's buffer

    def samples(self, split):
        records, path = Records(split, self.read), Path(f"{split}-{os.getpid()}.bin")
        torch.stack([x.repeat(self.width // 4) for x, _ in records.points]).numpy().tofile(path)
        records.path, records.file = path, None
        return records

    def read(self, records, index):
        records.file = records.file or records.path.open("rb")
        records.file.seek(index * self.width * 4)
        os.sched_yield()  # invites another worker to seek now
        return torch.tensor(np.frombuffer(records.file.read(self.width * 4), "f4")[-4:])


class FileOpenedAtOnce(FileOpenedOnFirstUse):
    def samples(self, split):
        records = super().samples(split)
        records.file = records.path.open("rb")
        records.file.read(1)
        return records


class FileOpenedForWritingToo(FileOpenedOnFirstUse):
    def samples(self, split):
        records = super().samples(split)
        records.file = records.path.open("r+b")
        return records


class ConnectionOpenedOnFirstUse(Plain):
    def samples(self, split):
        def read(records, index):
            if not hasattr(records, "connection"):
                records.connection, records.pid = sqlite3.connect(":memory:"), os.getpid()
            assert records.pid == os.getpid(), "a connection was carried across a fork"
            return records.points[records.connection.execute("select ?", [index]).fetchone()[0]][0]

        return Records(split, read)


class DataSetWithItsOwnGenerator(Plain):
    keys = ["loader.seed_generators=false"]
    same_on_ranks = resumes = with_workers = False

    def samples(self, split):
        noise = torch.Generator().manual_seed(0)
        scale = 0.5 if split == "train" else 0
        return Records(split, lambda r, n: r.points[n][0] + scale * torch.randn(4, generator=noise))


# Forms of batches


class DictSamples(Plain):
    def samples(self, split):
        return [{"image": x, "label": y} for x, y in points(split)]

    def collate(self, samples):
        batch = torch.utils.data.default_collate(samples)
        return batch, batch.pop("label")

    def forward(self, model, inputs):
        return model(inputs.pop("image"))


class TriplesWithWeights(Plain):
    def samples(self, split):
        return [(x, y, 1 + n % 3) for n, (x, y) in enumerate(points(split))]

    def collate(self, samples):
        x, *targets = torch.utils.data.default_collate(samples)
        return x, tuple(targets)

    def loss(self, outputs, targets):
        return cross_entropy(outputs, targets[0], reduction="none") * targets[1]

    def measure(self, outputs, targets):
        return super().measure(outputs, targets[0])

    def weight_of(self, targets):
        return len(targets[0])


@dataclasses.dataclass(frozen=True)
class Features:
    x: torch.Tensor
    names: list[str]
    scales: list[float]


class DataclassBatches(Plain):
    def collate(self, samples):
        x, y = torch.utils.data.default_collate(samples)
        return Features(x, list(map(str, y)), x.amax(1).tolist()), y

    def forward(self, model, inputs):
        return model(inputs.x * torch.tensor(inputs.scales)[:, None])


@dataclasses.dataclass
class Derived:
    x: torch.Tensor
    notes: list[str | None]

    def __post_init__(self):
        self.mask = self.x > -1


class DataclassWithDerivedParts(Plain):
    def collate(self, samples):
        x, y = torch.utils.data.default_collate(samples)
        return Derived(x, [str(n) if n else None for n in y.tolist()]), y

    def forward(self, model, inputs):
        has_note = torch.tensor([note is not None for note in inputs.notes])
        return model(inputs.x * inputs.mask + has_note[:, None])


class Encoding(UserDict):
    """As a Hugging Face tokenizer returns it."""

    def __getattr__(self, name):
        try:
            return self.__dict__["data"][name]
        except KeyError:
            raise AttributeError(name) from None

    def to(self, device, *, non_blocking=False):
        self.data = {key: value.to(device) for key, value in self.items()}
        return self


class TokenizerOutput(Plain):
    def collate(self, samples):
        x, y = torch.utils.data.default_collate(samples)
        return Encoding(values=x, mask=x > -1), y

    def forward(self, model, inputs):
        return model(inputs["values"] * inputs.mask)


class PackedSequences(Plain):
    def samples(self, split):
        return [(x[: 1 + n % 4, None], y) for n, (x, y) in enumerate(points(split))]

    def collate(self, samples):
        x, y = zip(*samples, strict=True)
        return rnn.pack_sequence(x, enforce_sorted=False), torch.tensor(y)

    def build_model(self):
        layer = Layer(lambda module, x: module.gru(x)[1][0])
        layer.gru = nn.GRU(1, 3)
        return layer


class GraphBatches(Plain):
    def samples(self, split):
        from torch_geometric.data import Data

        def graph(x, y, nodes):
            edges = torch.stack([torch.arange(nodes), torch.arange(nodes).roll(1)])
            return Data(x[None] * torch.arange(1, nodes + 1)[:, None], edges, y=torch.tensor([y]))

        return [graph(x, y, 2 + n % 3) for n, (x, y) in enumerate(points(split))]

    def collate(self, samples):
        from torch_geometric.data import Batch

        return (batch := Batch.from_data_list(samples)), batch.y

    def build_model(self):
        from torch_geometric.nn import GCNConv, global_mean_pool

        layer = Layer(lambda m, g: global_mean_pool(m.conv(g.x, g.edge_index), g.batch))
        layer.conv = GCNConv(4, 3)
        return layer


CASES = {
    name: case
    for name, case in list(globals().items())
    if isinstance(case, type) and issubclass(case, Plain) and case is not PerBatch
}
