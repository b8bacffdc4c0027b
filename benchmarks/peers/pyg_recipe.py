"""The usual recipe, as graph_speed.py's peer: RandomNodeLoader, and GCNConv on edge_index.

python pyg_recipe.py GRAPH.pt EPOCHS WORKERS [evaluate]
"""

import itertools
import json
import resource
import sys
import time

import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.loader import RandomNodeLoader
from torch_geometric.nn import GCNConv


class Gcn(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        sizes = itertools.pairwise([8, 256, 256, 112])
        self.layers = nn.ModuleList(GCNConv(*pair) for pair in sizes)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        for layer in self.layers[:-1]:
            x = layer(x, edge_index).relu()
        outputs: Tensor = self.layers[-1](x, edge_index)
        return outputs


def main(path: str, epochs: str, workers: str, evaluate: str = "") -> None:
    torch.manual_seed(0)
    data, model = Data(**torch.load(path)), Gcn()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    loader = RandomNodeLoader(data, num_parts=40, shuffle=True, num_workers=int(workers))
    seconds, result = [], {}
    for _ in range(int(epochs)):
        started = time.perf_counter()
        for part in loader:
            optimizer.zero_grad()
            outputs, targets = model(part.x, part.edge_index)[part.train], part.y[part.train]
            nn.functional.binary_cross_entropy_with_logits(outputs, targets).backward()
            optimizer.step()
        seconds.append(time.perf_counter() - started)
    if evaluate:  # in five parts, which drops four edges in five
        with torch.no_grad():
            parts = [
                (part.y[part.test], model(part.x, part.edge_index)[part.test])
                for part in RandomNodeLoader(data, num_parts=5)
            ]
        result["test/rocauc"] = roc_auc_score(*map(torch.cat, zip(*parts, strict=True)))
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps({"epoch_seconds": seconds, "peak_memory_mb": peak_mb, **result}))


if __name__ == "__main__":
    main(*sys.argv[1:])
