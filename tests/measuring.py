"""Runs a measuring stage's steps one after another, in this process."""

import itertools
from types import SimpleNamespace

from quantledger.stages.kld import Kld
from tests.stage_runner import run_step


def run_steps(stage, folder, calibrated_on=None, **paths):
    """Return the metrics and the output path of each step, by name. The stage is called `it`."""
    calibration = calibrated_on or {}
    ancestry = SimpleNamespace(
        calibration=lambda name: calibration.get(name, []), calibration_is_known=lambda *_: True
    )
    folder.mkdir(exist_ok=True)
    stage.check(paths)
    metrics = {}
    for number, (name, step) in zip(itertools.count(), stage.steps("it", ancestry).items()):
        # As a child process receives it.
        step = type(step).model_validate_json(step.model_dump_json())
        output = folder / f"{number}{step.suffix}"
        metrics[name] = run_step(step, output, **paths)
        paths[name] = output
    return metrics, paths


def measure(folder, reference, candidate, text, **settings):
    stage = Kld(reference="reference", candidates=["candidate"], text="text", **settings)
    return run_steps(stage, folder, reference=reference, candidate=candidate, text=text)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def write_ids(path, ids):
    return write(path, " ".join(map(str, ids)))
