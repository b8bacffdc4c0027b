"""What to write for a key from Lightning, Hydra, Hugging Face's Trainer or a home-made script.

Only keys that the config has refused are looked up here, so a task may declare any of these names.
"""

import difflib
import re

from engine.config.annotations import dotted_keys
from engine.config.sections import Config, Section
from engine.config.variables import HYDRA_KEYS

# Our key, or a sentence of advice, and the names that lead to it. A name with a dot counts only
# inside a section of that name.
ADVICE = {
    "seed": "random_seed manual_seed seed_everything random_state rng_seed",
    "data_seed": "data_seed split_seed",
    "output_dir": """save_top_path default_root_dir dirpath save_dir save_path save_folder out_dir
        output_path output_folder log_dir logging_dir checkpoint_dir ckpt_dir work_dir exp_dir
        result_dir results_dir""",
    "loader.batch_size": "bs batch train_batch_size batch_size_train minibatch_size",
    "loader.eval_batch_size": """val_batch_size valid_batch_size test_batch_size
        per_device_eval_batch_size""",
    "loader.num_workers": "workers n_workers dataloader_num_workers",
    "loader.drop_last": "dataloader_drop_last",
    "optim.lr": "learning_rate base_lr init_lr initial_lr max_lr",
    "optim.weight_decay": "wd",
    "optim.l2": "l2_reg l2_lambda lambda_l2 l2_penalty",
    "optim.betas": "beta1 beta2 adam_beta1 adam_beta2",
    "optim.eps": "adam_epsilon adam_eps optim.epsilon optimizer.epsilon",
    "optim.name": "optimizer optimiser opt optimizer_name optimizer.name optimizer.type optim.type",
    "optim.args": "optim_args optimizer_args optimizer_kwargs",
    "schedule.name": """scheduler lr_scheduler lr_schedule lr_scheduler_type sched scheduler.name
        lr_scheduler.name schedule.type""",
    "schedule.warmup_steps": "warmup warmup_iters num_warmup_steps",
    "schedule.every_epochs": "schedule.step_size scheduler.step_size lr_scheduler.step_size",
    "schedule.factor": "schedule.gamma scheduler.gamma lr_scheduler.gamma lr_gamma",
    "schedule.patience": "scheduler.patience lr_scheduler.patience",
    "train.epochs": "epochs epoch max_epochs max_epoch num_epochs n_epochs num_train_epochs",
    "train.accumulate": """accumulate_grad_batches gradient_accumulation_steps accumulation_steps
        grad_accum grad_accum_steps accum_iter""",
    "train.clip_norm": "gradient_clip_val max_grad_norm grad_clip clip_grad clip_grad_norm",
    "train.ema": "ema_decay model_ema use_ema EMAWeightAveraging",
    "train.patience": "patience early_stopping early_stop early_stopping_patience",
    "train.eval_every_epochs": "check_val_every_n_epoch eval_freq val_freq val_every",
    "train.log_every_steps": "log_every_n_steps logging_steps log_interval log_freq print_freq",
    "train.checkpoint_every_steps": "every_n_train_steps save_steps",
    "train.checkpoint_every_seconds": "train_time_interval",
    "train.keep_every_epochs": "every_n_epochs save_every save_freq save_interval",
    "train.init_from": "pretrained_path weights_path init_weights load_from",
    "train.deterministic": "full_determinism",
    "select.metric": "monitor metric_for_best_model",
    "select.mode": "greater_is_better direction",
    "hardware.device": "accelerator gpu gpu_id cuda use_cuda no_cuda use_gpu use_cpu",
    "hardware.devices": """multi_gpu use_multi_gpu gpus num_gpus n_gpu n_gpus gpu_ids device_ids
        world_size nproc_per_node num_processes ranks distributed ddp""",
    "hardware.strategy": "data_parallel distributed_backend",
    "hardware.eval_precision": "bf16_full_eval fp16_full_eval",
    "hardware.activation_checkpointing": "gradient_checkpointing grad_checkpointing",
    "hardware.threads": "num_threads n_threads",
    "hardware.compile": "torch_compile",
    "sweep.trials": "n_trials num_trials",
    "sweep.parallel": "n_jobs",
    "slurm.nodes": "num_nodes nnodes",
    "slurm.minutes": "timeout_min",
    "tracking.name": "run_name exp_name experiment_name wandb.name logger.name",
    "Set hardware.precision to fp32, bf16 or fp16.": """precision amp use_amp mixed_precision fp16
        bf16""",
    "Set loader.batch_size, which is the total over all devices.": """per_device_train_batch_size
        batch_size_per_gpu""",
    "A run takes train.epochs times train.steps_per_epoch steps.": """max_steps max_iters num_steps
        total_steps num_training_steps""",
    "Validation follows each epoch, whose length train.steps_per_epoch can set.": """eval_steps
        val_check_interval eval_interval eval_strategy evaluation_strategy limit_train_batches""",
    "For a quick trial, set train.steps_per_epoch=3 train.epochs=1.": "fast_dev_run",
    "Set schedule.warmup_epochs, which takes fractions too.": "warmup_ratio",
    "Set schedule.final_factor, the last rate as a share of optim.lr.": "min_lr eta_min",
    "A run keeps best.pt, by select.metric, and last.pt. train.keep_every_epochs keeps more.": """
        save_top_k save_last model_checkpoint enable_checkpointing save_total_limit save_strategy
        load_best_model_at_end""",
    "To continue a run, pass --resume DIR. To start from weights, set train.init_from.": """resume
        resume_from resume_from_checkpoint ckpt_path checkpoint checkpoint_path""",
    "TensorBoard's files are always written. For W&B or MLflow, set tracking.send_to.": """logger
        loggers report_to wandb use_wandb mlflow tensorboard""",
    "Set hardware.micro_batch, or splittable = True in the task to have it found.": """
        auto_find_batch_size micro_batch_size""",
    "Leave it out: the engine does that by itself.": """pin_memory dataloader_pin_memory
        persistent_workers num_sanity_val_steps use_distributed_sampler local_rank""",
    "A task's hooks take the place of callbacks; see docs/coming-from.md.": "callbacks",
    "Its keys are in the train and hardware sections; see docs/coming-from.md.": """trainer
        training_args""",
    "The task builds its objects, and a section's name key chooses among them.": "class_path",
}


def _plain(name: str) -> str:
    """Return the one spelling of max_epochs, max-epochs, maxEpochs and Hydra's +max_epochs."""
    return re.sub(r"[-_+ ]", "", name.lower())


_BY_NAME = {_plain(name): advice for advice, names in ADVICE.items() for name in names.split()}


def hint_for(key: str, root: type[Section]) -> str:
    """Return a sentence to append to the error about an unknown dotted key, or nothing."""
    if of_hydra := [part for part in key.lower().lstrip("+").split(".") if part in HYDRA_KEYS]:
        return f" {HYDRA_KEYS[of_hydra[0]]}"
    if re.fullmatch(r"optim\.groups\.[^.]+\.(lr|learning_rate)", key):
        return " A group has lr_factor, which multiplies optim.lr."
    if not (advice := _advice(_plain(key), list(dotted_keys(root)))):
        return ""
    is_script = {"script", "args"} <= root.model_fields.keys()
    if is_script and key.partition(".")[0] not in root.model_fields:
        return f" If it is for your program, write args.{key}."
    return f" {advice}" if " " in advice else f" Did you mean {advice}?"


def _advice(key: str, known: list[str]) -> str | None:
    """Try a near miss in the same section, then the task's own keys, ADVICE and the engine's."""
    section, _, name = key.rpartition(".")
    parts = {each: _plain(each).rpartition(".") for each in known}
    siblings = {last: each for each, (first, _, last) in parts.items() if first == section}
    namesakes = [each for each, (_, _, last) in parts.items() if last == name != "name"]
    engines = set(dotted_keys(Config))
    found = [
        *(siblings[each] for each in difflib.get_close_matches(name, siblings, n=1, cutoff=0.85)),
        _BY_NAME.get(".".join(key.split(".")[-2:])) if section else None,
        *(each for each in namesakes if each not in engines),
        _BY_NAME.get(name),
        *namesakes,
    ]
    return next(filter(None, found), None)
