"""Starts every child process, and sees to it that none outlives its purpose. No torch.

caller (Launcher) -- pipe --> supervisor (imports libraries, then only forks) --> children
"""
