"""The starter task as the only rank of a group, which the engine would not make for one rank."""

import json
import os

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
        ddp.average_gradients([layer.weight])
        dist.all_reduce(vote := torch.tensor([7]))  # on the CPU, as the engine's votes are
        seen = [dist.get_backend(), layer.weight.grad.tolist(), vote.item()]
        (run.dir / "seen.json").write_text(json.dumps(seen))
        dist.destroy_process_group()
        return {"val/accuracy": 0.0}
