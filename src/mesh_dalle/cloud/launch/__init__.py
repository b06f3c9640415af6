"""Starts a trainer on a TPU VM, and sees it through preemptions."""
