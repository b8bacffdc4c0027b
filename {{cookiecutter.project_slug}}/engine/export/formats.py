"""ONNX and torch.export: how each traces a model, saves it, and runs the saved file."""

import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.export import ExportedProgram

from engine.errors import InputError
from engine.export import devices
from engine.export.cases import Case
from engine.export.description import KEY
from engine.export.forward import Forward, Tensors
from engine.storage.files import to_json

Runner = Callable[[Tensors], list[Tensor]]


class Traced(NamedTuple):
    """Holds a traced model. `save` writes it with a description, and opens the file anew."""

    program: ExportedProgram
    save: Callable[[Path, dict[str, Any]], Runner]


def trace_pt2(forward: Forward, case: Case, shapes: Any, strict: bool) -> Traced:
    """Trace a model for torch.export.load."""
    program = torch.export.export(forward, _arguments(case), dynamic_shapes=shapes, strict=strict)
    devices.follow_inputs(program)
    # The file keeps its example inputs, and real samples must not travel with the model.
    program.example_inputs = tuple(map(torch.zeros_like, _arguments(case))), {}
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # It holds this machine's paths, and lines of code.

    def save(path: Path, facts: dict[str, Any]) -> Runner:
        buffer = io.BytesIO()  # on a full disk, torch's own writer would abort the process
        torch.export.save(program, buffer, extra_files={KEY: to_json(facts)})
        path.write_bytes(buffer.getbuffer())
        del buffer
        module = torch.export.load(path).module()

        def run(inputs: Tensors) -> list[Tensor]:
            outputs = module(*(tensor.clone() for tensor in inputs.values()))
            return [outputs] if isinstance(outputs, Tensor) else list(outputs)

        return run

    return Traced(program, save)


def trace_onnx(forward: Forward, case: Case, shapes: Any, strict: bool) -> Traced:
    """Trace a model, and translate it to ONNX."""
    source: Any = forward
    if strict:
        source = torch.export.export(forward, _arguments(case), dynamic_shapes=shapes, strict=True)
    onnx = torch.onnx.export(
        source,
        _arguments(case),
        input_names=list(case.inputs),
        output_names=list(case.outputs),
        dynamic_shapes=shapes,
        verbose=False,
    )
    assert onnx is not None and onnx.exported_program is not None

    def save(path: Path, facts: dict[str, Any]) -> Runner:
        graph = onnx.model.graph
        forms = facts["inputs"] + facts["outputs"]
        for value, form in zip([*graph.inputs, *graph.outputs], forms, strict=True):
            _name_axes(value.shape, form["shape"])
        for node in graph.all_nodes():
            node.metadata_props.clear()  # they hold tracebacks, with this machine's paths
            for value in node.outputs:  # torch names them after operators, such as `embedding`
                if value.name in case.inputs | case.outputs and not value.is_graph_output():
                    value.name = f"{value.name}.inner"
        onnx.model.metadata_props[KEY] = to_json(facts)
        onnx.save(path, external_data=False)  # from 1.5 GiB on, it makes a second file anyway
        return _open_onnx(path, list(case.outputs))

    return Traced(onnx.exported_program, save)


def _arguments(case: Case) -> tuple[Tensor, ...]:
    return tuple(t.clone(memory_format=torch.contiguous_format) for t in case.inputs.values())


def _name_axes(shape: Any, described: list[str | int | None]) -> None:
    for index, name in enumerate(described if shape and len(shape) == len(described) else []):
        if isinstance(name, str) and not isinstance(shape[index], int):
            shape[index] = name


def _open_onnx(path: Path, names: list[str]) -> Runner:
    runtime = import_onnx()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()  # or it takes all of the host's cores
    options.log_severity_level = 4  # its errors are raised as well
    session = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def run(inputs: Tensors) -> list[Tensor]:
        arrays = {name: tensor.contiguous().numpy() for name, tensor in inputs.items()}
        return [torch.as_tensor(array) for array in session.run(names, arrays)]

    return run


def import_onnx() -> Any:
    """Import what an ONNX export needs, and return onnxruntime with its usage reporting off."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it is read once, as the library starts
    try:
        import onnx  # noqa: F401
        import onnxruntime
        import onnxscript  # noqa: F401
    except ModuleNotFoundError as error:
        raise InputError(
            f'An .onnx file needs {error.name}. Install it with: pip install -e ".[export]"\n'
            "The other formats do without it."
        ) from None
    onnxruntime.disable_telemetry_events()  # for Windows, where the variable may not count
    return onnxruntime
