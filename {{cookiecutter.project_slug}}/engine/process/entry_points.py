"""The functions that child processes and Slurm jobs start in, as "module:function".

They are named rather than imported, since whoever starts them must stay free of torch.
"""

ANSWER_CALL = "engine.process.calls:answer"
EXECUTE = "engine.process.child:execute"
TRAIN = "engine.runner.train:train"
SUBMITTED_RUN = "engine.runner.submit:train_in_job"
SUBMITTED_TRIAL = "engine.sweep.backends.slurm:run_trial"
FIND_VALUES = "engine.runner.checks:find_values"
FIND_SHAPE = "engine.runner.checks:find_shape"
FIND_OWN_POINT = "engine.runner.checks:find_own_point"
CHECK_SWEEP = "engine.runner.checks:check_sweep"
TRY_DATA = "engine.runner.checks:try_data"
WRITE_REPORT = "engine.report.page:write_report"
FOLLOW = "engine.tracking.follower:follow"
SUPERVISOR = "engine.process.supervisor"  # a module that runs as a script

OPTIMIZER_IMPORT = "torch._dynamo"  # torch.optim needs it, and it takes as long as torch itself

# What a warm process imports, so that its forks need not.
TORCH = ("torch", OPTIMIZER_IMPORT)
RANK_IMPORTS = (*TORCH, "engine.runner.train")
TRIAL_IMPORTS = [*RANK_IMPORTS, "engine.runner.checks", "threadpoolctl"]
TRIAL_IMPORTS += ["torch.utils.serialization"]
TRIAL_IMPORTS += ["tensorboard.compat.proto.event_pb2", "tensorboard.summary.writer.record_writer"]

# A process that has started a GPU's driver can neither choose a card nor fork. Imports can start it
# unseen, as torch_geometric's does. So where there is a driver, a warm process takes only these.
LEAVE_THE_DRIVER_ALONE = {"engine", "tensorboard", "threadpoolctl", "timm", "torch", "torchvision"}
LEAVE_THE_DRIVER_ALONE |= {"PIL", "lightgbm", "numpy", "pandas", "scipy", "sklearn"}
