"""`task: script`: an outside program as a run or a trial. No torch."""
