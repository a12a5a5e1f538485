"""One healing run, from files to replacement tensors."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from quantledger.errors import BadInput, Refused, StageFailed
from quantledger.formats.replacements import ReplacementWriter
from quantledger.formats.token_ids import Tokens
from quantledger.kernels.solver import Solver
from quantledger.runners.engine import Model, Tokenizer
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
    from quantledger.stages.heal_tensors import HealTensors


def heal(config: "HealTensors", job: Job) -> HealMetrics:
    quant, reference = job.paths[config.model], job.paths[config.reference]
    pairs = pair_tensors(quant, reference)
    texts = [job.paths[name] for name in config.calibration]
    with Model(reference, config.engine, job.threads) as model:
        if config.ctx > model.trained_length:
            raise BadInput(
                f"ctx = {config.ctx} is more than the {model.trained_length} tokens "
                f"that {reference} was trained on"
            )
        graph = survey(model, pairs, config.scope(pairs, quant), quant)
        tokenizer = Tokenizer(reference)
        windows = calibration_windows(texts, tokenizer, config.ctx, config.tokens // config.ctx)
        memory = _memory_if_it_fits(graph, windows, model.vocabulary_size, job, quant)

        both = np.concatenate([windows, windows])
        wanted = np.zeros(both.shape, np.bool_)
        wanted[:, :: -output_stride(windows.size, model.vocabulary_size)] = True
        with (
            Solver(config.method, job.threads) as solver,
            ReplacementWriter(job.output, job.artifacts[config.model].sha256) as writer,
        ):
            healer = Healer(graph.uses, solver, writer, Checkpoint(job.checkpoint), job.progress)
            tap = FirstTokens(healer, both, tokenizer.bos)
            with model.context(
                tokens=both.size, sequences=len(both), outputs=int(wanted.sum()), tap=tap
            ) as context:
                context.run_together(tap.windows, wanted)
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
        reference_quantized=any(is_quantized(pair.reference) for pair in pairs.values()),
        estimated_memory=memory,
        replaced=replaced,
        tensors=healer.solved,
        untouched=graph.untouched,
    )


def _memory_if_it_fits(
    graph: Survey, windows: Tokens, vocabulary: int, job: Job, quant: Path
) -> int:
    budget = default_limits(job.limits).max_memory
    length, counts = windows.shape[1], range(1, len(windows) + 1)
    needs = [estimate_memory(graph, count, length, vocabulary, job.threads) for count in counts]
    if budget is None or needs[-1] <= budget:
        return needs[-1]
    fitting = [count for count, need in enumerate(needs, 1) if need <= budget]
    advice = f"tokens = {fitting[-1] * length} fits" if fitting else "Not even one window fits"
    raise BadInput(
        f"Healing {quant} on {windows.size} tokens needs about {needs[-1] / 2**30:.1f} GiB "
        f"of memory, and the limit is {budget / 2**30:.1f} GiB. {advice}."
    )
