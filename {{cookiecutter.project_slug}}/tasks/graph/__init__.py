"""Node classification: GCN, GraphSAGE or any PyG layer, on OGB, Planetoid or your own graph."""

import warnings

from tasks.graph.task import GraphTask

warnings.filterwarnings("ignore", "`torch.jit.script` is deprecated")  # PyG calls it on import

__all__ = ["GraphTask"]
