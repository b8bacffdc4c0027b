"""The case of tests/conformance/ that ZOO_CASE names, as a task.

ZOO_KILL_AFTER_STEP and ZOO_OOM_IN_STEP inject faults. They count the optimizers' steps, from 1.
"""

import os
import signal

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from conformance import open_loop, zoo
from engine import Config, SupervisedTask

steps_done = 0
oom_in_step = int(os.environ.get("ZOO_OOM_IN_STEP", 0))
kill_after_step = int(os.environ.get("ZOO_KILL_AFTER_STEP", 0))


def count_step(*_):
    global steps_done
    steps_done += 1
    if steps_done == kill_after_step:
        os.kill(os.getpid(), signal.SIGKILL)


register_optimizer_step_post_hook(count_step)


class Zoo((zoo.CASES | open_loop.CASES)[os.environ["ZOO_CASE"]], SupervisedTask):
    config: Config

    def loss(self, outputs, targets):
        global oom_in_step
        loss = super().loss(outputs, targets)
        if torch.is_grad_enabled() and steps_done + 1 >= oom_in_step > 0:
            oom_in_step = 0
            # It is abandoned with its state changed and its gradients made.
            (loss["loss"] if isinstance(loss, dict) else loss).mean().backward()
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")
        return loss
