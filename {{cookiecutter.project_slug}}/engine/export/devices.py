"""Freeing a .pt2 file from the CPU, on which it was traced.

A trace turns `device=x.device` into the constant `cpu`, and `module.to()` moves only parameters and
buffers. A file cannot hold "the device of x" either, but it can hold `tensor.type_as(x)`.
"""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from engine.task import nested

aten = torch.ops.aten


def follow_inputs(program: ExportedProgram) -> None:
    """Put every tensor that the program makes or holds on the device of its inputs."""
    signature = program.graph_signature
    for module in program.graph_module.modules():  # A no_grad block has a graph of its own.
        if not isinstance(module, GraphModule):
            continue
        given = [node for node in module.graph.find_nodes(op="placeholder") if _is_tensor(node)]
        constants = []
        if module is program.graph_module:
            constants = [n for n in given if n.name in signature.inputs_to_lifted_tensor_constants]
            given = [node for node in given if node.name in signature.user_inputs]
        for node in list(module.graph.nodes):
            if node.op == "call_function" and _reads_a_tensor(node):
                _forget_device(node)
            elif node.op == "call_function" and _is_tensor(node) and given:
                _move_result(node, given[0])
        for node in constants:
            _move_constant(node, given[0])
        module.recompile()


def _is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), Tensor)


def _reads_a_tensor(node: Node) -> bool:
    """Tell whether a node has an operand to take its device from, which `arange` has not."""
    source: Any = node.args[0] if node.target is operator.getitem else node
    return bool(list(nested.tensors([each.meta.get("val") for each in source.all_input_nodes])))


def _forget_device(node: Node) -> None:
    if node.target is aten.to.device:
        node.target, node.args = aten.to.dtype, (node.args[0], *node.args[2:])
    node.kwargs = {name: value for name, value in node.kwargs.items() if name != "device"}


def _move_result(node: Node, anchor: Node) -> None:
    """Turn the node itself into the move, since the program's signature may have its name."""
    with node.graph.inserting_before(node):
        made = node.graph.node_copy(node)
        like = _empty_beside(anchor, node)
    node.target, node.args, node.kwargs = aten.type_as.default, (made, like), {}


def _move_constant(node: Node, anchor: Node) -> None:
    first = next(each for each in node.graph.nodes if each.op != "placeholder")
    with node.graph.inserting_before(first):
        moved = node.graph.call_function(aten.type_as.default, (node, _empty_beside(anchor, node)))
    moved.meta["val"] = node.meta["val"]
    node.replace_all_uses_with(moved, lambda user: user is not moved and user.op != "output")


def _empty_beside(anchor: Node, node: Node) -> Node:
    """Add an empty tensor with the anchor's device and the node's dtype."""
    value = node.meta["val"]
    empty = node.graph.call_function(aten.new_empty.default, (anchor, [0]), {"dtype": value.dtype})
    empty.meta["val"] = value.new_empty(0)
    return empty
