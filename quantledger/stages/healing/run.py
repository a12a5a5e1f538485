"""One healing run, from files to replacement tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from quantledger.errors import BadInput, Refused, StageFailed
from quantledger.formats.gguf_header import read_tensors
from quantledger.formats.replacements import ReplacementWriter
from quantledger.kernels.solver import Solver
from quantledger.runners.engine import Model, Tap, Tokenizer
from quantledger.runners.watchdog.limits import default_limits
from quantledger.stages.base import Job
from quantledger.stages.calibration import calibration_windows
from quantledger.stages.healing.first_tokens import FirstTokens
from quantledger.stages.healing.memory import estimate_memory, output_stride
from quantledger.stages.healing.metrics import HealMetrics
from quantledger.stages.healing.pairing import is_quantized, pair_tensors
from quantledger.stages.healing.solutions import Checkpoint
from quantledger.stages.healing.streams import Healer
from quantledger.stages.healing.survey import Survey, survey

if TYPE_CHECKING:
    from quantledger.stages.heal_tensors import HealOptions, HealTensors


@contextmanager
def surveyed(config: "HealOptions", job: Job) -> Iterator[tuple[Model, Survey]]:
    """The reference, and how its graph uses the quant's weights."""
    quant, reference = job.paths[config.model], job.paths[config.reference]
    pairs = pair_tensors(quant, reference)
    with Model(reference, config.engine, job.threads) as model:
        if config.ctx > model.trained_length:
            raise BadInput(
                f"ctx = {config.ctx} is more than the {model.trained_length} tokens "
                f"that {reference} was trained on"
            )
        yield model, survey(model, pairs, config.scope(pairs, quant), quant)


def heal(config: "HealTensors", job: Job) -> HealMetrics:
    quant, reference = job.paths[config.model], job.paths[config.reference]
    texts = [job.paths[name] for name in config.calibration]
    with surveyed(config, job) as (model, graph):
        tokenizer = Tokenizer(reference)
        windows = calibration_windows(texts, tokenizer, config.ctx, config.tokens // config.ctx)
        memory = memory_if_it_fits(config, job, model, graph, len(windows))

        both = np.concatenate([windows, windows])
        wanted = np.zeros(both.shape, np.bool_)
        wanted[:, :: -output_stride(windows.size, model.vocabulary_size)] = True
        with (
            Solver(config.method, job.threads) as solver,
            ReplacementWriter(job.output, job.artifacts[config.model].sha256) as writer,
        ):
            healer = Healer(graph.uses, solver, writer, Checkpoint(job.checkpoint), job.progress)
            # After BOS, every window has the same sink, and more of it would teach nothing.
            varied = tokenizer.bos is None and graph.mask_restarts
            tap: Tap = FirstTokens(healer, config.ctx) if varied else healer
            with model.context(
                tokens=both.size, sequences=len(both), outputs=int(wanted.sum()), tap=tap
            ) as context:
                context.run_together(both, wanted)
            if healer.unfinished:
                raise StageFailed(
                    f"The graph of {reference} changes with the size of the batch: "
                    f"{healer.unfinished[0]} was not reached"
                )
            replaced = sum(tensor.replaced for tensor in healer.solved)
            if not replaced:
                raise Refused(f"No tensor of {quant} could be improved on this calibration text")
    return HealMetrics(
        calibration_tokens=windows.size,
        windows=len(windows),
        reference_quantized=any(map(is_quantized, read_tensors(reference).values())),
        estimated_memory=memory,
        replaced=replaced,
        tensors=healer.solved,
        untouched=graph.untouched,
    )


def memory_if_it_fits(
    config: "HealOptions", job: Job, model: Model, graph: Survey, windows: int
) -> int:
    budget = default_limits(job.limits).max_memory
    needs = [
        estimate_memory(graph, count, config.ctx, model.vocabulary_size, job.threads)
        for count in range(1, windows + 1)
    ]
    if budget is None or needs[-1] <= budget:
        return needs[-1]
    fitting = [count for count, need in enumerate(needs, 1) if need <= budget]
    advice = f"tokens = {fitting[-1] * config.ctx} fits" if fitting else "Not even one window fits"
    raise BadInput(
        f"Healing {job.paths[config.model]} on {windows * config.ctx} tokens needs about "
        f"{needs[-1] / 2**30:.1f} GiB of memory, and the limit is {budget / 2**30:.1f} GiB. "
        f"{advice}."
    )
