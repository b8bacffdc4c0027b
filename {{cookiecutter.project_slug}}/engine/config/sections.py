"""The engine's config keys. A task adds its own in a subclass of `Config`."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator
from pydantic.types import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from engine.config.direction import natural_mode

FORMAT_VERSION = 2

Auto = Literal["auto"]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Line = Annotated[str, Field(pattern=r"^[^\x00-\x1f']+$")]  # for a line of a job script
Factor = Annotated[float, Field(gt=0, lt=1)]


class Section(BaseModel):
    """A group of config keys: typed, frozen and strict. A key's docstring is its editor help."""

    model_config = ConfigDict(
        frozen=True,
        strict=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        populate_by_name=True,
        protected_namespaces=(),
    )


class Loader(Section):
    batch_size: PositiveInt = 64
    """Samples in a batch, over all devices together."""
    eval_batch_size: PositiveInt | None = None
    """For evaluation and prediction; null means batch_size."""
    num_workers: NonNegativeInt | Auto = "auto"
    """Loader processes for each rank. auto measures. It changes no result but a stream's."""
    drop_last: bool = False
    """Leave out the samples after a pass's last whole training batch."""
    seed_generators: bool = True
    """Seed the random generators that a data set or `augment` keeps for itself."""
    getitems: bool = True
    """Read a batch in one call, and under one seed, where a data set has `__getitems__`."""


class Group(Section):
    """Parameters that learn differently from the rest. Each joins the first group that matches."""

    match: str | tuple[str, ...]
    """One or more patterns for names of parameters, such as "backbone.*" or "*.bias"."""
    lr_factor: NonNegativeFloat = 1.0
    """Multiplies optim.lr."""
    weight_decay: NonNegativeFloat | None = None
    """null means optim.weight_decay."""
    l2: NonNegativeFloat | None = None
    """null means optim.l2."""
    frozen_epochs: NonNegativeInt = 0
    """The parameters and their norm statistics stay fixed for this many epochs."""
    frozen: bool = False
    """They stay fixed for good."""


class Optim(Section):
    name: str
    lr: PositiveFloat = 1e-3
    """The learning rate, before the schedule."""
    l2: NonNegativeFloat = 0.0
    """The explicit penalty l2 * sum(w^2), with any optimizer."""
    weight_decay: NonNegativeFloat = 0.0
    """The optimizer's own, decoupled for adamw, adafactor and muon. torch's adamw has 0.01."""
    exempt_bias_and_norm: bool = False
    """Leave biases and norm layers out of l2 and weight_decay."""
    args: dict[str, Any] = {}
    """Further arguments of the optimizer's class, such as `{alpha: 0.95}`."""
    groups: dict[str, Group] = {}

    @model_validator(mode="before")
    @classmethod
    def _name_in_any_case(cls, given: Any) -> Any:
        name = given.get("name") if isinstance(given, dict) else None
        return given | {"name": name.lower()} if isinstance(name, str) else given


class Adam(Optim):
    name: Literal["adam", "adamw", "adamax", "nadam", "radam", "sparseadam"] = "adam"
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.999)
    """Decay rates of the two moment estimates."""
    eps: PositiveFloat = 1e-8
    """Added to the denominator."""


class Sgd(Optim):
    name: Literal["sgd"] = "sgd"
    momentum: BelowOne = 0.0
    """0.9 is usual."""
    nesterov: bool = False
    """Nesterov momentum."""

    @model_validator(mode="after")
    def _nesterov_needs_momentum(self) -> Self:
        if self.nesterov and not self.momentum:
            raise ValueError("nesterov needs optim.momentum above 0")
        return self


class Rmsprop(Optim):
    name: Literal["rmsprop"] = "rmsprop"
    momentum: BelowOne = 0.0
    eps: PositiveFloat = 1e-8


class Muon(Optim):
    name: Literal["muon"] = "muon"
    momentum: BelowOne = 0.95
    nesterov: bool = True
    eps: PositiveFloat = 1e-7


class Adadelta(Optim):
    name: Literal["adadelta"] = "adadelta"
    eps: PositiveFloat = 1e-6


class Adagrad(Optim):
    name: Literal["adagrad"] = "adagrad"
    eps: PositiveFloat = 1e-10


class OtherOptim(Optim):
    name: Literal["adafactor", "asgd", "rprop"] = "adafactor"


class Schedule(Section):
    name: str
    warmup_epochs: NonNegativeFloat = 0.0
    """The rate rises in a straight line over this many epochs; fractions count."""
    warmup_steps: NonNegativeInt = 0
    """The same, in optimizer steps."""

    @model_validator(mode="after")
    def _one_warmup(self) -> Self:
        if self.warmup_epochs and self.warmup_steps:
            raise ValueError("set either warmup_epochs or warmup_steps to 0")
        return self


class Constant(Schedule):
    name: Literal["constant"] = "constant"


class TimedSchedule(Schedule):
    epochs: PositiveInt | None = None
    """The schedule's length, after which it holds its last rate; null means train.epochs."""


class Decay(TimedSchedule):
    final_factor: BelowOne = 0.0
    """The rate falls towards lr * final_factor."""


class WholeDecay(Decay):
    name: Literal["cosine", "linear"] = "cosine"


class Wsd(Decay):
    name: Literal["wsd"] = "wsd"
    decay_epochs: NonNegativeFloat | None = None
    """The rate stays, and falls in a straight line over so many last epochs; null is a fifth."""


class Stepwise(TimedSchedule):
    name: Literal["step"] = "step"
    every_epochs: PositiveInt = 10
    """Epochs between reductions."""
    factor: Factor = 0.1
    """Each reduction multiplies the rate by this."""


class Plateau(Schedule):
    name: Literal["plateau"] = "plateau"
    patience: PositiveInt = 3
    """Reduce the rate after this many validations in a row without a new best."""
    factor: Factor = 0.1
    """Each reduction multiplies the rate by this."""


class Train(Section):
    epochs: NonNegativeInt = 10
    """Each is a pass over the training data, or steps_per_epoch. 0 only scores the model."""
    steps_per_epoch: PositiveInt | None = None
    """An epoch is this many optimizer steps, over as many passes as they take."""
    accumulate: PositiveInt = 1
    """Batches in each optimizer step."""
    clip_norm: PositiveFloat | None = None
    """Clip the gradient, with the l2 term in it, to this total norm."""
    ema: Factor | None = None
    """The decay of a moving average of the weights, which validation and best.pt then use."""
    ema_warmup: bool = True
    """Begin with a lower decay, so that the average soon forgets the first weights."""
    ema_buffers: Literal["norms", "all"] = "norms"
    """The buffers that are averaged too: norm layers' running statistics, or all."""
    patience: PositiveInt | None = None
    """Stop early after this many validations in a row without a new best."""
    eval_every_epochs: PositiveInt = 1
    """Validate this often, and after the last epoch."""
    log_every_steps: PositiveInt = 100
    """Log the loss this often within an epoch."""
    checkpoint_every_steps: PositiveInt | None = None
    """Write last.pt this often, besides each epoch."""
    checkpoint_every_seconds: PositiveFloat | None = 600.0
    """Write last.pt when it is this old."""
    keep_every_epochs: PositiveInt | None = None
    """Keep the model of every such epoch, as epoch-N.pt."""
    keep_state_every_epochs: PositiveInt | None = None
    """Keep all of last.pt after every such epoch, as state-N.pt, to branch from."""
    save_frozen: bool = True
    """With false, checkpoints leave out the weights that build_model froze."""
    init_from: Path | None = None
    """Start from the weights in this file, or from this run folder's best.pt."""
    branch_from: Path | None = None
    """Go on from another run's full state: its state-N.pt, or its folder for last.pt."""
    skip_nonfinite: NonNegativeInt = 0
    """Skip and count up to so many steps in a row whose loss or gradient is not finite."""
    keep_eval_modes: bool = False
    """A part that build_model leaves in evaluation mode stays there, even if it is trainable."""
    deterministic: bool = False
    """Use only repeatable GPU kernels. An exact resume on a GPU needs it."""


class Select(Section):
    """The metric that decides best.pt, early stopping, plateaus and a sweep's winner."""

    metric: str = "val/loss"
    """A validation metric. The task gives the default."""
    mode: Literal["min", "max"] = "min"
    """Which way is better. It can be left out for plain names, such as loss and accuracy."""

    @field_validator("metric")
    @classmethod
    def _is_validation(cls, metric: str) -> str:
        if not metric.startswith("val/"):
            name = metric.rpartition("/")[2]
            raise ValueError(f"selection uses validation data only. Did you mean val/{name}?")
        return metric

    @model_validator(mode="before")
    @classmethod
    def _mode_follows_name(cls, given: Any) -> Any:
        if isinstance(given, dict) and "metric" not in given and cls is not Select:
            own = cls.__annotations__.keys() & {"metric", "mode"}  # the defaults of a subclass
            given = {key: cls.model_fields[key].default for key in own} | given
        metric = given.get("metric") if isinstance(given, dict) else None
        mode = natural_mode(metric) if isinstance(metric, str) else None
        return {"mode": mode, **given} if mode else given  # without one, `resolve` asks for it

    def improves(self, score: float, best: float | None) -> bool:
        """Tell whether a score beats the best so far. NaN and infinity never do."""
        if not abs(score) < float("inf"):
            return False
        return best is None or (score < best if self.mode == "min" else score > best)


class Hardware(Section):
    device: str = Field(default="auto", examples=["auto", "cpu", "cuda", "cuda:0", "mps"])
    """auto, cpu, cuda, cuda:N or mps. auto and cuda take the GPUs with the most free memory."""
    devices: PositiveInt | Literal["all"] = 1
    """How many GPUs, or all for every card with room. On the CPU, how many ranks."""
    strategy: Literal["auto", "single", "dp", "ddp", "fsdp"] = "auto"
    """auto, single, ddp, fsdp or dp (DataParallel). auto is ddp for several devices."""
    shard: tuple[str, ...] = ()
    """Patterns for the modules that fsdp gathers one at a time; by default the repeated blocks."""
    threads: PositiveInt | Auto = "auto"
    """CPU threads of each training process."""
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    """bf16 and fp16 train in mixed precision, fp16 with a loss scaler."""
    eval_precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    """The same for evaluation and prediction."""
    activation_checkpointing: bool | tuple[str, ...] = False
    """Recompute the repeated blocks in the backward pass, or the modules of these patterns."""
    micro_batch: PositiveInt | Auto = "auto"
    """The most samples in a rank's forward pass; auto is all. See docs/hardware.md."""
    tf32: bool = True
    """Allow TF32 in float32 training steps on GPUs that have it."""
    channels_last: bool = False
    """A faster memory layout for 2D convolutions. The model must use reshape, not view."""
    compile: bool = False
    """Train through torch.compile."""
    min_free_mb: NonNegativeInt = 1024
    """A GPU with less free memory counts as full."""
    wait_seconds: NonNegativeFloat = 0.0
    """How long to wait for a GPU when all are full."""
    rank_timeout_seconds: Annotated[float, Field(gt=0, le=1e9)] = 1800.0
    """How long a rank waits for the others, as during a slow validation, before the run fails."""

    @field_validator("device")
    @classmethod
    def _is_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:[0-9]+)?", device):
            raise ValueError(f"must be auto, cpu, cuda, cuda:N or mps, got {device}")
        return device

    @model_validator(mode="after")
    def _count_fits(self) -> Self:
        if self.devices != 1 and self.strategy == "single":
            raise ValueError("strategy single needs hardware.devices: 1")
        if self.activation_checkpointing and self.strategy == "dp":
            raise ValueError("activation_checkpointing does not work with dp. Use strategy ddp")
        if self.strategy == "fsdp" and self.channels_last:
            raise ValueError("fsdp shards only contiguous weights, so turn channels_last off")
        if self.strategy == "fsdp" and self.precision == "fp16":
            raise ValueError("fsdp does not work with the loss scaler of fp16. Use bf16")
        if self.devices != 1 and self.device not in ("auto", "cpu", "cuda"):
            raise ValueError(f"{self.device} is one device, so hardware.devices must be 1")
        return self


class Sweep(Section):
    """Read by sweeps only."""

    sampler: Literal["grid", "random", "tpe"] = "grid"
    """grid, random or tpe. The last two need sweep.trials."""
    space: dict[str, Any] = {}
    """For each dotted key a list, or choice(...), range(...) or interval(...)."""
    trials: PositiveInt | None = None
    """How many points; each runs once for each seed. null means the whole grid."""
    seeds: Annotated[tuple[Seed, ...], Field(min_length=1)] | None = None
    """Repeat each point with these seeds, and rank it by the mean."""
    confirm_seeds: NonNegativeInt = 0
    """The three best points then run on so many fresh seeds, whose mean picks the winner."""
    include_base: bool = False
    """Make the config's own values the first trial, which no pruner ends."""
    average_over: str | None = None
    """A key of the space, such as data.fold. Points are ranked by the mean over its values."""
    pruner: Literal["median", "asha"] | None = None
    """median ends trials that fall behind the completed ones. asha is successive halving."""
    first_rung: PositiveInt = 1
    """With asha, the epoch after which trials first pause."""
    reduction: Annotated[int, Field(ge=2)] = 3
    """With asha, one in so many trials goes on from a rung, to so many times the epochs."""
    max_minutes: PositiveFloat | None = None
    """When trials have run for so long, the sweep ends with what it has, as with --finish."""
    keep_checkpoints: NonNegativeInt | None = None
    """Only the winners and so many of the best ended trials keep theirs; null keeps all."""
    parallel: PositiveInt | Auto = "auto"
    """Trials at a time. auto follows the cores, memory and GPUs; under Slurm it is 16."""
    trials_per_gpu: PositiveInt = 1
    """How many trials parallel: auto puts on one card."""
    timeout: PositiveFloat | None = None
    """Seconds for each attempt at a trial."""
    grace_seconds: NonNegativeFloat = 10.0
    """Time for a trial to save after it is told to stop, before it is killed."""
    memory_limit_mb: PositiveInt | None = None
    """RAM for a trial and its children."""
    output_limit_mb: PositiveInt = 100
    """How much a trial may print."""
    retries: NonNegativeInt = 0
    """Further attempts at a trial that fails."""
    give_up_after: PositiveInt = 5
    """Stop when this many trials have failed and none has completed."""
    start: Literal["fork", "fresh"] = "fork"
    """fork from a warm process where that is safe, or always start a fresh interpreter."""
    for_each: str | None = None
    """A separate search for each value of this key: those in the space, or those in the data."""
    backend: Literal["local", "slurm"] = "local"
    """Where trials run: on this machine, or each as a Slurm job."""

    @model_validator(mode="after")
    def _seeds_fit(self) -> Self:
        if self.seeds and len(set(self.seeds)) < len(self.seeds):
            raise ValueError("sweep.seeds repeats a seed")
        if self.seeds and self.pruner:
            raise ValueError("a pruned seed would bias the mean: set sweep.seeds or sweep.pruner")
        if self.average_over and self.pruner:
            raise ValueError("a pruned trial would bias the mean: set average_over or pruner")
        return self


class Slurm(Section):
    """What a job asks for: a trial's with `sweep.backend: slurm`, or a run's with --submit."""

    partition: Line | None = None
    """null is the cluster's default."""
    nodes: PositiveInt = 1
    """Above 1, for a single run, each GPU of each node is a rank."""
    gpus: NonNegativeInt = 0
    """On each node."""
    gpu_type: Line | None = None
    """Such as a100; null takes any."""
    cpus: PositiveInt | None = None
    """Cores on each node; null is the cluster's default."""
    memory_mb: PositiveInt | None = None
    """RAM on each node; null is the cluster's default."""
    minutes: PositiveInt = 240
    """The time limit, at which a job saves and is requeued."""
    save_seconds: Annotated[int, Field(gt=0, le=65535)] = 120
    """How long before the time limit the job saves, capped at half of the limit."""
    max_requeues: NonNegativeInt = 20
    """After this many requeues, a job that runs out of time is recorded as timeout."""
    poll_seconds: PositiveFloat = 10.0
    """How often a sweep asks the queue."""
    options: dict[str, bool | Line] = {}
    """Other flags of sbatch, such as `{account: lab, qos: low, exclusive: true}`."""

    @field_validator("options")
    @classmethod
    def _are_free_flags(cls, options: dict[str, Any]) -> dict[str, Any]:
        ours = "array clusters cpus-per-task error gpus gpus-per-node gpus-per-task gres job-name "
        ours += "mem no-requeue nodes ntasks ntasks-per-node output parsable partition quiet "
        ours += "requeue signal test-only time wait wrap"
        for flag in options:
            if not re.fullmatch(r"[a-z][a-z-]+", flag):
                raise ValueError(f"{flag!r} is not a long flag of sbatch, such as mail-user")
            if any(each.startswith(flag) for each in ours.split()):  # sbatch takes abbreviations
                raise ValueError(f"{flag} is decided by the engine and the other slurm keys")
        return options

    def seconds_to_save(self) -> int:
        return min(self.save_seconds, self.minutes * 30)


class Tracking(Section):
    """What a run or a sweep is called, and where it is shown. None of it affects training."""

    name: str | None = None
    """A name for the run or the sweep; null means its folder's."""
    tags: tuple[str, ...] = ()
    """Words to find it by, such as `[paper, ablation]`."""
    send_to: tuple[Literal["wandb", "mlflow"], ...] = ()
    """The trackers that get its config, curves and final metrics: wandb, mlflow or both."""

    @field_validator("tags", "send_to", mode="before")
    @classmethod
    def _is_a_list(cls, given: Any) -> Any:
        if isinstance(given, str):
            raise ValueError(f"must be a list, as in [{given}]")
        return given

    def labels(self, earlier: dict[str, Any]) -> dict[str, Any]:
        """Return the name and the tags. One that the config leaves out keeps its earlier value."""
        own = {"name": self.name, "tags": self.tags}
        return {k: v if k in self.model_fields_set else earlier.get(k, v) for k, v in own.items()}


class Config(Section):
    """Everything that decides a run."""

    format_version: PositiveInt = FORMAT_VERSION
    """Written into saved configs."""
    task: str
    """A module or package in tasks/."""
    seed: Seed = 0
    """All randomness in training derives from it."""
    data_seed: Seed | None = 0
    """Seeds load_data, so that every seed gets the same split; null means seed."""
    output_dir: Path = Path("runs")
    """Where new run and sweep folders go."""
    loader: Loader = Loader()
    optim: Adam | Sgd | Rmsprop | Muon | Adadelta | Adagrad | OtherOptim = Adam()
    schedule: Constant | WholeDecay | Wsd | Stepwise | Plateau = Constant()
    train: Train = Train()
    select: Select = Select()
    hardware: Hardware = Hardware()
    sweep: Sweep = Sweep()
    slurm: Slurm = Slurm()
    tracking: Tracking = Tracking()
