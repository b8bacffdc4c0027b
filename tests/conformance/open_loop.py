"""Each hook and key that opens the loop, beside what one would write for it in plain PyTorch.

A case's `keys` and hooks are for the engine. Its `plain_` methods are for `train`, below.
"""

import itertools
import random
from types import SimpleNamespace

import torch
from torch import nn, optim
from torch.nn.functional import cross_entropy, softplus
from torch.optim import lr_scheduler, swa_utils
from torch.utils.data import IterableDataset, WeightedRandomSampler, default_collate

from conformance import zoo
from conformance.plain_loop import BATCH, DECAY, EPOCHS, LR, MOMENTUM, generator, seed


def train(case):
    """Return the last weights, and each epoch's validated weights and validation loss."""
    torch.set_num_threads(1)
    data, history = case.load_data(), []
    seed("model")
    model = case.build_model()
    run = case.run = SimpleNamespace(step=0, epoch=0, total_steps=EPOCHS * case.steps)
    case.plain_start(model)
    batches = (batch for number in itertools.count() for batch in case.plain_pass(data, number))
    for _ in range(EPOCHS):
        case.plain_epoch(model.train())
        for inputs, targets in itertools.islice(batches, case.steps):
            case.plain_step(model, inputs, targets)
            run.step += 1
            with torch.no_grad():
                seed("after_step", run.step)
                getattr(case, "after_step", lambda _: None)(model)
        with torch.no_grad():
            scored = case.plain_scored(model).eval()
            inputs, targets = default_collate(zoo.points("val"))
            loss = case.plain_loss(scored, inputs, targets).item()
            history.append(({k: v.clone() for k, v in scored.state_dict().items()}, loss))
            run.epoch += 1
            getattr(case, "after_validation", lambda *_: None)(model, {"val/loss": loss})
    return model.state_dict(), history


def sgd(parameters, lr=LR):
    return optim.SGD(parameters, lr, MOMENTUM, weight_decay=DECAY)


class Open(zoo.Plain):
    keys, steps, tolerance = (), 5, 0.0

    def plain_start(self, model):
        self.optimizers, self.schedulers = [sgd(model.parameters())], []

    def plain_pass(self, data, number):
        order = torch.randperm(len(data["train"]), generator=generator("order", number))
        return [default_collate([data["train"][n] for n in rows]) for rows in order.split(BATCH)]

    def plain_epoch(self, model):
        pass

    def plain_loss(self, model, inputs, targets):
        return self.loss(self.forward(model, inputs), targets)

    def plain_penalty(self, model):
        return 0

    def plain_step(self, model, inputs, targets):
        model.zero_grad()
        (self.plain_loss(model, inputs, targets) + self.plain_penalty(model)).backward()
        for each in self.optimizers + self.schedulers:
            each.step()

    def plain_scored(self, model):
        return model


# Optimizers and schedules


class RmsPropWithArguments(Open):
    keys = ["optim={name: RMSprop, lr: 0.01, args: {alpha: 0.9, centered: true}}"]

    def plain_start(self, model):
        options = {"alpha": 0.9, "centered": True, "weight_decay": DECAY}
        options["momentum"] = 0.9  # from the base config's SGD
        self.optimizers, self.schedulers = [optim.RMSprop(model.parameters(), 0.01, **options)], []


class MuonAndAdamW(Open):
    keys = ["optim={name: muon, lr: 0.02}"]
    same_in_pieces = same_on_ranks = None  # Muon rounds its update to bfloat16

    def plain_start(self, model):
        matrices, rest = ([p for p in model.parameters() if p.dim() == n] for n in (2, 1))
        self.schedulers, self.optimizers = [], [optim.Muon(matrices, 0.02, DECAY, 0.9)]
        self.optimizers += [optim.AdamW(rest, 0.02, weight_decay=DECAY, fused=True)]


class SparseAdamAndAdam(Open):
    keys = ["optim={name: sparseadam, weight_decay: 0}"]

    def build_model(self):
        layer = zoo.Layer(lambda module, x: x + module.table(x.argmax(1)))
        layer.table = nn.Embedding(6, 6, sparse=True)
        return zoo.mlp(layer)

    def plain_start(self, model):
        rest = [*model[0].parameters(), *model[3].parameters()]
        self.schedulers, self.optimizers = [], [optim.SparseAdam(model[1].parameters(), LR)]
        self.optimizers += [optim.Adam(rest, LR, fused=True)]


class GroupsWithRatesAndPenalties(Open):
    keys = [
        "optim.groups.biases={match: '*.bias', weight_decay: 0, lr_factor: 2}",
        "optim.groups.first={match: '0.*', lr_factor: 0.5, l2: 0.03}",
    ]
    tolerance = 1e-6

    def plain_start(self, model):
        biases = {"params": [model[0].bias, model[2].bias], "lr": 2 * LR, "weight_decay": 0}
        groups = [
            biases,
            {"params": [model[0].weight], "lr": LR / 2},
            {"params": [model[2].weight]},
        ]
        self.optimizers, self.schedulers = [sgd(groups)], []

    def plain_penalty(self, model):
        return 0.03 * model[0].weight.square().sum()


class GroupsFrozenAtFirstAndForGood(Open):
    keys = [
        "optim.groups.late={match: '0', frozen_epochs: 2}",
        "optim.groups.norm={match: '1.*', frozen: true}",
    ]

    def build_model(self):
        return zoo.mlp(nn.BatchNorm1d(6))

    def plain_epoch(self, model):
        model[0].requires_grad_(self.run.epoch >= 2)
        model[1].requires_grad_(False).eval()


class NormStatisticsFrozenAtFirst(Open):
    keys = ["optim.groups.norm={match: '1', frozen_epochs: 1}"]
    same_in_pieces = same_on_ranks = None

    def build_model(self):
        return zoo.mlp(nn.BatchNorm1d(6, affine=False))

    def plain_epoch(self, model):
        model[1].train(self.run.epoch >= 1)


class LinearDecayAfterWarmUp(Open):
    keys, tolerance = ["schedule={name: linear, warmup_steps: 3}"], 1e-6

    def plain_start(self, model):
        self.optimizers = [optimizer := sgd(model.parameters())]
        rising = lr_scheduler.LinearLR(optimizer, 1 / 3, 1, total_iters=2)
        falling = lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=12)
        self.schedulers = [lr_scheduler.SequentialLR(optimizer, [rising, falling], [3])]


class OwnScheduler(Open):
    def build_scheduler(self, optimizer, total_steps):
        return lr_scheduler.OneCycleLR(optimizer, 0.2, total_steps)  # it moves the momentum too

    def plain_start(self, model):
        self.optimizers = [sgd(model.parameters())]
        self.schedulers = [self.build_scheduler(self.optimizers[0], 15)]


class OwnSchedulersInSequence(OwnScheduler):
    def build_scheduler(self, optimizer, total_steps):
        parts = [lr_scheduler.LinearLR(optimizer), lr_scheduler.MultiStepLR(optimizer, [2, 4])]
        return lr_scheduler.SequentialLR(optimizer, parts, [10])


class OwnOptimizerWithTheConfigsSchedule(Open):
    keys, tolerance = ["schedule={name: step, every_epochs: 1, factor: 0.5}"], 1e-6

    def build_optimizer(self, model):
        groups = [{"params": model[0].parameters(), "lr": 0.02}, {"params": model[2].parameters()}]
        return optim.NAdam(groups, 0.01)

    def plain_start(self, model):
        self.optimizers = [self.build_optimizer(model)]
        self.schedulers = [lr_scheduler.StepLR(self.optimizers[0], 5, 0.5)]


class MovingAverage(Open):
    keys, tolerance, buffers = ["train.ema=0.5"], 1e-6, False

    def build_model(self):
        mask = torch.tensor([0, 0, 0, 0, 0, -torch.inf])
        return zoo.mlp(zoo.Layer(lambda module, x: x * module.mask.exp(), mask=mask))

    def plain_start(self, model):
        super().plain_start(model)

        def average(old, new, count):  # with the warm-up of TensorFlow's ExponentialMovingAverage
            return old.lerp(new, 1 - min(0.5, (2 + int(count)) / (11 + int(count))))

        self.average = swa_utils.AveragedModel(model, avg_fn=average, use_buffers=self.buffers)

    def plain_step(self, model, inputs, targets):
        super().plain_step(model, inputs, targets)
        self.average.update_parameters(model)

    def plain_scored(self, model):
        return self.average.module


class MovingAverageOfNormStatistics(MovingAverage):
    buffers, same_in_pieces, same_on_ranks = True, None, None

    def build_model(self):
        norm = nn.BatchNorm1d(6)
        norm.num_batches_tracked = None  # torch would average even this counter
        return zoo.mlp(norm)


class MovingAverageOfComplexWeights(MovingAverage):
    def build_model(self):
        layer = zoo.Layer(lambda module, x: (x * module.turn).real + (x * module.turn).imag)
        layer.turn = nn.Parameter(torch.randn(6, dtype=torch.complex64))
        return zoo.mlp(layer)


# The step


class NamedLossesWithAnnealing(Open):
    def loss(self, outputs, targets):
        size, weight = outputs.square().sum(1), self.run.step / self.run.total_steps
        fit = cross_entropy(outputs, targets)
        return {"loss": fit + weight * size.mean() / 9, "fit": fit, "size": size, "weight": weight}

    def plain_loss(self, model, inputs, targets):
        return super().plain_loss(model, inputs, targets)["loss"]


class TwoOptimizersInTurn(Open):
    """A critic with a gradient penalty learns twice in each step, and the rest in every other."""

    keys, tolerance = ["optim.l2=0.01", "train.clip_norm=0.5"], 1e-6

    def build_model(self):
        model = zoo.Layer(lambda module, x: module.net(x))
        model.net, model.critic = (
            zoo.mlp(),
            nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)),
        )
        return model

    def critic_loss(self, model, inputs, targets):
        outputs = model(inputs).detach().requires_grad_()
        verdicts = model.critic(outputs)
        (slopes,) = torch.autograd.grad(verdicts.sum(), outputs, create_graph=True)
        return softplus(verdicts).mean() + (slopes.norm(dim=1) - 1).square().mean()

    def net_loss(self, model, inputs, targets):
        return self.loss(outputs := model(inputs), targets) - model.critic(outputs).mean()

    def build_optimizer(self, model):
        return {"net": sgd(model.net.parameters()), "critic": sgd(model.critic.parameters(), 0.02)}

    def build_scheduler(self, optimizer, total_steps):
        return lr_scheduler.ExponentialLR(optimizer, 0.95)

    def updates(self, number):
        return [(self.critic_loss, "critic")] * 2 + [(self.net_loss, "net")] * (number % 2 == 0)

    def train_step(self, step):
        for loss_fn, name in self.updates(step.number):
            step.update(loss_fn, name)

    def plain_start(self, model):
        self.optimizers = self.build_optimizer(model)
        self.schedulers = {k: self.build_scheduler(v, 15) for k, v in self.optimizers.items()}

    def plain_step(self, model, inputs, targets):
        for loss_fn, name in self.updates(self.run.step):
            own = list(getattr(model, name).parameters())
            self.optimizers[name].zero_grad()
            (loss_fn(model, inputs, targets) + 0.01 * sum(w.square().sum() for w in own)).backward()
            nn.utils.clip_grad_norm_(own, 0.5)
            self.optimizers[name].step()
            self.schedulers[name].step()


class FrozenGroupThatTheStepThaws(Open):
    keys = ["optim.groups.first={match: '0', frozen: true}"]

    def train_step(self, step):
        step.update(lambda m, inputs, targets: self.loss(m.requires_grad_()(inputs), targets))

    def plain_epoch(self, model):
        model[0].requires_grad_(False)


class UpdateOfOnlyFrozenLayers(Open):
    keys = ["optim.groups.all={match: '*', frozen_epochs: 1}"]
    same_in_pieces = None  # the injected fault has a backward pass of its own

    def train_step(self, step):
        step.update(self.plain_loss)

    def plain_step(self, model, inputs, targets):
        if self.run.epoch:
            super().plain_step(model, inputs, targets)


class GradientPenaltyInForward(Open):
    """Under DDP this differentiates through the wrapper, twice."""

    def forward(self, model, inputs):
        with torch.enable_grad():
            outputs = model(inputs := inputs.clone().requires_grad_())
            (slopes,) = torch.autograd.grad(outputs.sum(), inputs, create_graph=True)
        return outputs * (1 + slopes.square().sum(1, keepdim=True) / 9)


class HooksWithState(Open):
    heat, calls = 1.0, 0

    def loss(self, outputs, targets):
        return cross_entropy(outputs / self.heat, targets)

    def after_step(self, model):
        self.calls += 1
        model[0].weight.clamp_(-0.4, 0.4).add_(random.random() * torch.randn(4) / 9 / self.calls)

    def after_validation(self, model, metrics):
        self.heat *= 0.9 if metrics["val/loss"] < 5 else 2
        model[2].weight.mul_(0.5)

    def state_dict(self):
        return {"heat": self.heat, "calls": self.calls}

    def load_state_dict(self, state):
        vars(self).update(state)


# Orders, steps and streams


class OrderThatFollowsTheState(HooksWithState):
    def sample_order(self, epoch):
        return WeightedRandomSampler([1 + (n + self.calls + epoch) % 7 for n in range(40)], 40)

    def plain_pass(self, data, number):
        seed("order", number)
        order = torch.tensor(list(self.sample_order(number)))
        return [default_collate([data["train"][n] for n in rows]) for rows in order.split(BATCH)]


class AugmentationThatFollowsTheStep(Open):
    keys, steps = ["train.steps_per_epoch=4"], 4

    def augment(self, inputs, targets):
        return inputs * (1 + self.run.step / 9), targets

    def plain_step(self, model, inputs, targets):
        super().plain_step(model, *self.augment(inputs, targets))


class AugmentationThatFollowsTheState(HooksWithState, AugmentationThatFollowsTheStep):
    def augment(self, inputs, targets):
        return inputs * self.heat, targets


class EpochsOfFewerSteps(Open):
    keys, steps = ["train.steps_per_epoch=3"], 3


class EpochsOfMoreSteps(Open):
    keys, steps = ["train.steps_per_epoch=7"], 7


class Rotating(IterableDataset):
    def __init__(self, split):
        self.points, self.start = zoo.points(split), 0

    def set_epoch(self, epoch):
        self.start = 3 * epoch

    def __iter__(self):
        return iter(self.points[self.start :] + self.points[: self.start])


class Bookmarked(Rotating):
    done = 0

    def __iter__(self):
        for sample in itertools.islice(super().__iter__(), self.done, None):
            self.done += 1
            yield sample
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class Stream(Open):
    samples = Rotating

    def plain_pass(self, data, number):
        data["train"].set_epoch(number)
        return list(torch.utils.data.DataLoader(data["train"], BATCH))


class StreamWithState(Stream):
    samples = Bookmarked


class StreamInEpochsOfSteps(StreamWithState):
    keys, steps = ["train.steps_per_epoch=7"], 7


class NoValidation(Open):
    def load_data(self):
        return {"train": zoo.points("train")}


CASES = {
    name: case
    for name, case in list(globals().items())
    if isinstance(case, type) and issubclass(case, Open) and case is not Open
}
