"""Runs a sweep in this process."""

from quantledger.stages.sweep import Sweep
from tests.scripted_server import honest, serving
from tests.stage_runner import run_step

QUICK = {"levels": [2], "runs": 2, "max_tokens": 8, "prompt_tokens": 48, "run_timeout": 60}


def sweep(paths=None, **config):
    return run_step(Sweep.model_validate(QUICK | config), "unused", **(paths or {}))


def scripted(script=honest, documents=None, engine=None, paths=None, **config):
    """The metrics, and the requests that the server got."""
    with serving(script, documents) as server:
        engines = [{"api": "openai", "url": server.url} | (engine or {})]
        return sweep(paths, engines=engines, **config), server.requests


def level_of(script, **settings):
    return scripted(script, **settings)[0].levels[0]
