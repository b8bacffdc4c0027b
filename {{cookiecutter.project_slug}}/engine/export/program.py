"""Writing the task's `forward` as .onnx or .pt2: trace it, save it, and check the saved file."""

import logging
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import Dim, ExportedProgram

from engine.errors import InputError
from engine.export import cases, description, formats
from engine.export.cases import Axis, Case
from engine.export.failures import NotExportable, explained
from engine.export.forward import Forward
from engine.task.base import defines
from engine.task.supervised import SupervisedHooks
from engine.training.data.example import Examples
from engine.training.data.seeding import reseed

log = logging.getLogger(__name__)

Facts = dict[str, Any]
_LARGEST_PROBE = 4096


class FixedSize(NotExportable):
    """Says that a trace has made a constant of a size that is to be free."""


def write(
    task: SupervisedHooks, model: nn.Module, examples: Examples, path: Path, facts: Facts
) -> tuple[Facts, str]:
    """Write and check the file. Return its whole description, and a sentence on the check."""
    forward = Forward(task, model, examples[max(examples)])
    instead = "Or export the bare weights, as .safetensors or .pth."
    try:
        real = cases.real_cases(forward, examples)
        if path.suffix == ".onnx":
            instead = "Or try .pt2, or export the bare weights, as .safetensors or .pth."
        if path.suffix == ".onnx" and cases.is_random(forward, real[0]):
            raise NotExportable(
                "its outputs are random in evaluation mode, so the file could not be checked. "
                "Draw the noise only `if self.training`, or take it as an input"
            )
        axes = cases.find_axes(forward, real, list(examples), pads=defines(task, "collate"))
        try:
            return _write(forward, real, axes, path, facts)
        except NotExportable as error:
            if all(axis.varies for axis in axes):
                raise
            written = _write(forward, real, [axis for axis in axes if axis.varies], path, facts)
            log.warning(f"The file takes only the examples' length. With a free one, {error}.")
            return written
    except NotExportable as error:
        raise InputError(
            f"The {task.config.task} task cannot be exported as {path.suffix}: {error}.\nNothing "
            f"was written. A fix needs no new training: export with --new-code. {instead}"
        ) from None


def _write(
    forward: Forward, real: list[Case], axes: list[Axis], path: Path, facts: Facts
) -> tuple[Facts, str]:
    first, places = real[0], [place for axis in axes for place in axis.places]
    shapes = tuple({d: Dim.AUTO for n, d in places if n == name} for name in first.inputs)
    trace = formats.trace_onnx if path.suffix == ".onnx" else formats.trace_pt2

    def traced_with_limits(strict: bool) -> tuple[formats.Traced, dict[str, Any]]:
        with explained("the trace failed"):
            traced = trace(forward, first, {"tensors": shapes}, strict)
        return traced, {axis.name: _limits(traced.program, first, axis) for axis in axes}

    try:
        traced, limits = traced_with_limits(strict=False)
    except FixedSize as fixed:  # torch's strict tracer can do less, but it follows len(x).
        try:
            traced, limits = traced_with_limits(strict=True)
        except NotExportable:
            raise fixed from None
    tried = real + cases.instead_of_blank(forward, first)
    for axis in axes:
        sizes = _other_sizes(axis, axis.size(first), limits[axis.name])
        tried += cases.resized(forward, first, axis, sizes - {axis.size(case) for case in real})
    seen = {axis.name: [axis.size(case) for case in tried] for axis in axes}
    facts = facts | {
        "inputs": description.forms([case.inputs for case in tried], seen),
        "outputs": description.forms([case.outputs for case in tried], seen),
        "axes": limits,
    }
    with explained("the file could not be saved and opened again"):
        run = traced.save(path, facts)

    gaps = []
    for case in tried:
        reseed(case.label)
        try:
            with explained(f"the file fails on {case.label}"), torch.no_grad():
                found = run(case.inputs)
        except NotExportable:
            if any(case is each for each in real) or _is_within(case, axes, limits):
                raise
        else:  # past a limit the file may refuse its inputs, but it must not be wrong
            gaps.append(cases.compare(case, found))
    for name, limit in limits.items():
        if limit != {"min": 1, "max": None}:
            upper = f"to {limit['max']}" if limit["max"] else "on"
            log.warning(f"The file is valid for a {name} from {limit['min']} {upper} only.")
    checked = f"On {len(gaps)} batches, it and the run's model differ by at most {max(gaps):.1g}"
    return facts, checked


def _limits(program: ExportedProgram, case: Case, axis: Axis) -> dict[str, Any]:
    """Return the sizes of an axis for which the model's code takes the path that was traced."""
    names = dict(zip(case.inputs, program.graph_signature.user_inputs, strict=True))
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    least, most = 1, float("inf")
    for name, dimension in axis.places:
        size = values[names[name]].shape[dimension]
        span = None if isinstance(size, int) else program.range_constraints.get(size.node.expr)
        is_fixed_batch = span and span.lower == span.upper and axis.name == "batch"
        if isinstance(size, int) or size.node.expr.is_number or is_fixed_batch:
            raise FixedSize(
                f"the trace holds only for a {axis.name} of {axis.size(case)}, as when Python "
                "loops over that dimension, or takes len(x) or int() of its size where x.shape[0] "
                "would do. An RNN can have a free length in .onnx only"
            )
        if span and span.lower != span.upper:  # torch 2.11 gives an RNN's free length one value
            least = max(least, int(span.lower) if span.lower > 2 else 1)  # torch takes 2 for "any"
            most = min(most, float(span.upper))
    return {"min": least, "max": int(most) if most < 10**6 else None}


def _other_sizes(axis: Axis, size: int, limit: dict[str, Any]) -> set[int]:
    """Return the sizes at which code tends to go another way, such as `if length % 8: pad`."""
    multiples = {size + -size % step for step in ([8] if axis.name == "batch" else [8, 64])}
    beyond = {limit["max"] + 1} if (limit["max"] or _LARGEST_PROBE) < _LARGEST_PROBE else set()
    return {1, size - 1, size + 1, 2 * size, limit["min"] - 1} | multiples | beyond


def _is_within(case: Case, axes: list[Axis], limits: dict[str, Any]) -> bool:
    spans = [(limits[axis.name], axis.size(case)) for axis in axes]
    return all(span["min"] <= size <= (span["max"] or size) for span, size in spans)
