"""What `seed` and `data_seed` decide."""

from pathlib import Path

import torch

from harness import assert_same_run, record

SPLIT = """
    class Own(zoo.Plain, SupervisedTask):
        def load_data(self):
            train, val = torch.utils.data.random_split(self.samples("train"), [30, 10])
            self.info["val"] = val.indices
            return {"train": train, "val": val}
"""


def test_every_seed_is_scored_on_the_same_rows(cli, own):
    def rows(*keys):
        cli.train("own", run := Path("".join(keys)), *keys)
        return torch.load(run / "best.pt")["info"]["val"]

    own(SPLIT)
    assert rows("seed=1") == rows("seed=2") != rows("data_seed=2") == rows("seed=2", "data_seed=~")


def test_generators_inside_a_data_set_follow_the_seed_alone(cli, own):
    own("""
        import functools, random

        class Shake:
            def __init__(self, generator): self.generator = generator
            def __call__(self, x): return x + self.generator.random()

        class Shaken(torch.utils.data.Dataset):
            def __init__(self, samples):
                self.samples, noise = samples, torch.Generator()
                noise.seed()
                self.steps = [Shake(np.random.default_rng()), Shake(random.Random())]
                self.steps.append(lambda x: x + torch.rand(4, generator=noise))
            def __len__(self): return len(self.samples)
            def __getitem__(self, index):
                x, y = self.samples[index]
                x = functools.reduce(lambda x, step: step(x), self.steps, x)
                if self.samples[index] is self.samples[0] and torch.is_grad_enabled():
                    print(x.sum().item())
                return x, y

        class Own(zoo.Plain, SupervisedTask):
            def load_data(self):
                train = torch.utils.data.Subset(Shaken(self.samples("train")), range(40))
                return super().load_data() | {"train": train}
    """)
    cli.train("own", "resumed", "train.epochs=1")
    cli.train("own", "resumed", "loader.num_workers=2")
    done = cli.train("own", "whole")
    assert_same_run(Path("resumed"), Path("whole"))
    assert record(Path("resumed"))["exact"] is True
    *_, first_epoch, second_epoch = [x for x in done.out.splitlines() if x[0] in "-0123456789"]
    assert first_epoch != second_epoch
