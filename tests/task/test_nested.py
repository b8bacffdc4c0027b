"""Moving, cutting and recognising batches. The meta device stands in for a GPU."""

import collections
import dataclasses
import types

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, unpack_sequence
from torch_geometric.data import Batch as GraphBatch
from torch_geometric.data import Data

from conformance.zoo import Encoding
from engine import Config, InputError, SupervisedTask
from engine.task import nested
from engine.training.data.batch import Batch
from engine.training.data.datasets import Datasets
from engine.training.data.fingerprint import recognise, refuse_other_data

META = torch.device("meta")
Record = dataclasses.make_dataclass("Record", ["x"], frozen=True, slots=True)
Pair = collections.namedtuple("Pair", ["name", "x"])


class Holder:
    def __init__(self, x):
        self.x, self.address = x, id(self)


# For each form: how to wrap a tensor of rows, and how to find it again.
CONTAINERS = {
    "dict": (lambda x: {"x": x}, lambda form: form["x"]),
    "named tuple": (lambda x: Pair("text", x), lambda form: form.x),
    "tuple after a text": (lambda x: ("text", x), lambda form: form[1]),
    "dataclass": (Record, lambda form: form.x),
    "namespace": (lambda x: types.SimpleNamespace(x=x), lambda form: form.x),
    "UserDict": (lambda x: collections.UserDict(x=x), lambda form: form["x"]),
    "read-only mapping": (lambda x: types.MappingProxyType({"x": x}), lambda form: form["x"]),
    "tokenizer output": (lambda x: Encoding(x=x), lambda form: form.x),
    "graphs": (lambda x: GraphBatch.from_data_list([Data(r[None]) for r in x]), lambda g: g.x),
    "packed": (lambda x: pack_sequence(list(x[:, None])), lambda form: form.data),
}
OBJECTS = {
    "array": lambda x: x.numpy(),
    "sparse": lambda x: x.to_sparse(),
    "bytes": lambda x: x.numpy().tobytes(),
    "graph": Data,
    "any object": Holder,
}


@pytest.mark.parametrize("form", CONTAINERS)
def test_a_copy_is_moved(form):
    wrap, find = CONTAINERS[form]
    given = wrap(torch.ones(3, 2))
    moved = nested.to_device(given, META)
    assert type(moved) is type(given) and find(moved).is_meta and find(given).is_cpu


def test_a_packed_sequences_batch_sizes_stay_on_the_cpu():
    assert nested.to_device(pack_sequence([torch.ones(3, 1)]), META).batch_sizes.is_cpu


def test_an_object_that_moves_itself_decides_what_moves():
    @dataclasses.dataclass
    class Padded:
        x: torch.Tensor
        lengths: torch.Tensor

        def to(self, device):
            self.x = self.x.to(device)

    moved = nested.to_device([Padded(torch.ones(2), torch.ones(2))], META)[0]
    assert moved.x.is_meta and moved.lengths.is_cpu


@pytest.mark.parametrize("form", CONTAINERS)
def test_it_is_cut_between_samples(form):
    wrap, find = CONTAINERS[form]
    x = torch.rand(5, 2)
    batch = Batch.whole(wrap(x))
    first, second = batch.split(3)
    assert torch.equal(find(first.inputs), x[:2]) and torch.equal(find(second.inputs), x[2:])
    assert torch.equal(find(batch.inputs), x)


def test_unsorted_sequences_keep_their_order_in_pieces():
    sequences = [torch.rand(length, 1) for length in (1, 4, 2, 3)]
    _, second = Batch.whole(pack_sequence(sequences, enforce_sorted=False)).split(2)
    torch.testing.assert_close(unpack_sequence(second.inputs), sequences[2:])


def graphs_with_a_later_attribute():
    graphs = GraphBatch.from_data_list([Data(torch.ones(1, 2)) for _ in range(4)])
    graphs.noise = torch.ones(4)
    return graphs


@pytest.mark.parametrize(
    "part",
    [
        torch.ones(2, 9),
        torch.tensor(7.0),
        7,
        ["a", "b"],
        Holder(0),
        graphs_with_a_later_attribute(),
    ],
    ids=["edges", "scalar", "total", "other texts", "object", "graphs"],
)
def test_a_batch_with_a_part_that_has_no_rows_stays_whole(part):
    assert len(Batch((torch.ones(4), part), None, 4).split(2)) == 1


def fingerprint_of(wrap, shift):
    class Wrapping(SupervisedTask):
        build_model = loss = None

        def load_data(self):
            return dict.fromkeys(["train", "val"], list(np.arange(9.0) + shift))

        def collate(self, samples):
            return wrap(torch.tensor(samples)[:, None]), None

    return recognise(Datasets(Wrapping(Config(task="t"))), {})


@pytest.mark.parametrize("form", [*CONTAINERS, *OBJECTS])
def test_other_data_is_noticed_inside_it(form):
    wrap = OBJECTS.get(form) or CONTAINERS[form][0]
    first = fingerprint_of(wrap, 0)
    assert fingerprint_of(wrap, 0) == first
    with pytest.raises(InputError, match="differs in train inputs, val inputs"):
        refuse_other_data(fingerprint_of(wrap, 3), first)
