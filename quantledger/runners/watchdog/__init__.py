"""Runs a program as a child process tree, under limits on memory, swapping and time."""

from quantledger.runners.watchdog.client import Watched, watch
from quantledger.runners.watchdog.limits import Trip, default_limits, wait_for_headroom

__all__ = ["Trip", "Watched", "default_limits", "wait_for_headroom", "watch"]
