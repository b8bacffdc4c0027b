"""The batches that a file is checked on, with what the run's own model gives for them."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.errors import describe
from engine.export.failures import NotExportable
from engine.export.forward import Forward, Tensors, input_tensors, named_leaves
from engine.training.data.example import Examples
from engine.training.data.seeding import reseed

_TOKEN_TYPES = (torch.int32, torch.int64)


@dataclass(frozen=True)
class Case:
    """Holds a batch and the model's outputs for it. Its label also seeds the model's noise."""

    label: str
    inputs: Tensors
    outputs: Tensors


@dataclass(frozen=True)
class Axis:
    """Stands for the dimensions of the inputs that have one size, which is to be free."""

    name: str
    places: list[tuple[str, int]]  # an input's name and its dimension
    varies: bool  # between the examples, so that a file with a fixed size would be of no use
    can_resize: bool  # not where inputs refer to each other, as a graph's edges do to its nodes

    def size(self, case: Case) -> int:
        name, dimension = self.places[0]
        return case.inputs[name].shape[dimension]


def run_model(forward: Forward, inputs: Tensors, label: str) -> Case:
    """Call the task's `forward`. Of its outputs, only tensors count."""
    reseed(label)
    with torch.no_grad():
        given = forward.outputs_for([tensor.clone() for tensor in inputs.values()])
    outputs = {k: v for k, v in named_leaves(given, "output").items() if isinstance(v, Tensor)}
    renamed = {f"output_{k}" if k in inputs else k: v.clone() for k, v in outputs.items()}
    return Case(label, inputs, renamed)


def real_cases(forward: Forward, examples: Examples) -> list[Case]:
    """Return a case for each example, the largest first."""
    if len(examples) < 2:
        raise NotExportable(
            "its data is a single batch, as with one whole graph, so nothing could show that the "
            "file is right for other inputs"
        )
    cases = []
    for size, inputs in examples.items():
        tensors, label = input_tensors(inputs), f"a batch of {size}"
        try:
            cases.append(case := run_model(forward, tensors, label))
        except Exception as error:
            raise NotExportable(f"its forward() fails on {label}. {describe(error)}") from error
        if _ranks(tensors) != _ranks(cases[0].inputs) or [*case.outputs] != [*cases[0].outputs]:
            raise NotExportable(
                "the number of its inputs or outputs depends on the batch, as with a list that has "
                "a tensor for each sample. Stack or pad such tensors into one"
            )
        if not case.outputs:
            raise NotExportable("its forward() returns no tensor")
        if nan := [name for name, tensor in case.outputs.items() if tensor.isnan().all()]:
            raise NotExportable(f"its {nan[0]} is NaN for {label}, so no file could be checked")
    return cases


def _ranks(tensors: Tensors) -> list[tuple[str, int]]:
    return [(name, tensor.dim()) for name, tensor in tensors.items()]


def is_random(forward: Forward, case: Case) -> bool:
    """Tell whether the outputs change with the seed."""
    again = run_model(forward, case.inputs, "another seed").outputs
    return not all(
        torch.equal(v.nan_to_num(), again[k].nan_to_num()) for k, v in case.outputs.items()
    )


def find_axes(forward: Forward, cases: list[Case], sizes: Sequence[int], pads: bool) -> list[Axis]:
    """Return the batch axis, and the others whose size varies or may vary.

    A few examples can have one length by chance. So the model is tried on other lengths of
    integer sequences, which are likely to be tokens, and of everything if the task `pads`.
    """
    groups: dict[tuple[int, ...], list[tuple[str, int]]] = defaultdict(list)
    for name, tensor in cases[0].inputs.items():
        for dimension in range(tensor.dim()):
            seen = tuple(case.inputs[name].shape[dimension] for case in cases)
            groups[seen].append((name, dimension))
    batch = groups.pop(tuple(sizes), [])
    varying = {name for seen in groups if len(set(seen)) > 1 for name, _ in groups[seen]}
    can_resize = bool(batch) and varying <= {name for name, _ in batch}
    lengths: list[Axis] = []
    for seen, places in groups.items():
        name = f"length_{len(lengths) + 1}" if lengths else "length"
        axis = Axis(name, places, len(set(seen)) > 1, can_resize)
        is_tokens = any(d == 1 and cases[0].inputs[n].dtype in _TOKEN_TYPES for n, d in places)
        may_vary = seen[0] > 2 and (pads or is_tokens)
        if axis.varies or (may_vary and resized(forward, cases[0], axis, [seen[0] - 1])):
            lengths.append(axis)
    return [Axis("batch", batch, True, can_resize), *lengths] if batch else lengths


def resized(forward: Forward, case: Case, axis: Axis, sizes: Iterable[int]) -> list[Case]:
    """Return a case for each size that the model accepts, cut short or with its end repeated."""
    cases = []
    for size in sorted(set(sizes) - {0, axis.size(case)}) if axis.can_resize else []:
        inputs, index = dict(case.inputs), torch.arange(size).clamp(max=axis.size(case) - 1)
        with contextlib.suppress(Exception):  # as for a text that is longer than the context
            for name, dimension in axis.places:
                inputs[name] = inputs[name].index_select(dimension, index)
            cases.append(run_model(forward, inputs, f"a {axis.name} of {size}"))
    return cases


def instead_of_blank(forward: Forward, case: Case) -> list[Case]:
    """Return a case of random zeros and ones if the example is blank, as a BatchSource's may be."""
    if all(len(tensor.unique()) == 1 for tensor in case.inputs.values()):
        inputs = {k: torch.randint(2, v.shape).to(v.dtype) for k, v in case.inputs.items()}
        with contextlib.suppress(Exception):
            return [run_model(forward, inputs, "random inputs")]
    return []


def compare(case: Case, found: Sequence[Tensor]) -> float:
    """Return the largest difference between a file's outputs and the model's, if it is rounding."""
    largest = 0.0
    if len(found) != len(case.outputs):
        raise NotExportable(f"for {case.label}, the file has another number of outputs")
    for (name, expected), given in zip(case.outputs.items(), found, strict=True):
        # A model that calls squeeze() drops the batch dimension for one sample, and a file may not.
        if (given.dtype, given.squeeze().shape) != (expected.dtype, expected.squeeze().shape):
            raise NotExportable(
                f"for {case.label}, the file's {name} is {given.dtype} {list(given.shape)}, and "
                f"the model's is {expected.dtype} {list(expected.shape)}"
            )
        ours, theirs = (each.flatten().to(torch.complex128) for each in (expected, given))
        is_close = torch.isclose(theirs, ours, *_tolerances(expected), equal_nan=True)
        gaps = (theirs - ours).abs()
        if not is_close.all():
            raise NotExportable(
                f"for {case.label}, the file's {name} differs from the model's by up to "
                f"{gaps[~is_close].max():.2g}. A trace follows one path through the code, and "
                "keeps whatever Python or NumPy computed there as a constant"
            )
        largest = max([largest, *gaps.nan_to_num(0, 0).topk(min(1, len(gaps))).values.tolist()])
    return largest


def _tolerances(expected: Tensor) -> tuple[float, float]:
    """Return the relative and the absolute tolerance. Integers must be equal."""
    sizes = expected[expected.isfinite()].abs() if expected.is_floating_point() else torch.ones(0)
    if not len(sizes):
        return 0, 0
    relative = 1e-4 if expected.itemsize >= 4 else 2e-2
    # The largest value sets the scale, unless it is an outlier such as the -1e9 of a mask.
    return relative, relative * min(sizes.max().item(), max(1, sizes.median().item()))
