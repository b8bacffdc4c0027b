"""Sends run folders to W&B and MLflow. No torch.

run or sweep (sending.py) --> for each tracker a process that reads the folder (follower.py)

Training never imports a tracker's client or talks to it, so a tracker cannot disturb it.
"""
