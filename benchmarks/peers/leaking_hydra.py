"""A Hydra application that keeps 100 MiB alive after each of its jobs."""

import hydra
import psutil
from omegaconf import DictConfig

kept: list[bytes] = []


@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(cfg: DictConfig) -> None:
    kept.append(b"x" * 100 * 2**20)
    print("loss", cfg.seed, "MiB", psutil.Process().memory_info().rss / 2**20)


if __name__ == "__main__":
    main()
