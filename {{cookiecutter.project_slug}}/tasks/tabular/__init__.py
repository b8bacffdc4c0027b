"""LightGBM on a table, with time-ordered folds and a model for each group."""

from tasks.tabular.task import TabularTask

__all__ = ["TabularTask"]
