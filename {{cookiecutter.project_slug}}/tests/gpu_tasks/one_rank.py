"""The starter task as the only rank of a group, which the engine would not make for one rank."""

import json
import os
from unittest import mock

import torch
import torch.distributed as dist

from engine.training.devices import ddp, ranks
from tasks.starter import Starter


class OneRank(Starter):
    def fit(self, run):
        os.environ.update(
            RANK="0", WORLD_SIZE="1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo"
        )
        ranks.join(torch.device(run.device).type, 60, str(run.dir / "store"))
        layer = torch.nn.Linear(2, 1).to(run.device)
        wrapped = torch.nn.parallel.DistributedDataParallel(layer)
        wrapped(torch.tensor([[1.0, 2.0], [3.0, 4.0]], device=run.device)).sum().backward()
        table = torch.nn.Embedding(2, 1, sparse=True).to(run.device)
        table(torch.tensor([1], device=run.device)).sum().backward()
        square = torch.eye(2, device=run.device)
        with mock.patch.object(ranks, "world_size", lambda: 2):  # Alone, it would send nothing.
            ranks.broadcast([square.T, square.to_sparse()])
            ddp.average_gradients([layer.weight, table.weight])
        gradients = [layer.weight.grad.tolist(), table.weight.grad.to_dense().tolist()]
        dist.all_reduce(vote := torch.tensor([7]))  # on the CPU, as the engine's votes are
        seen = [dist.get_backend(), gradients, vote.item()]
        (run.dir / "seen.json").write_text(json.dumps(seen))
        dist.destroy_process_group()
        return {"val/accuracy": 0.0}
