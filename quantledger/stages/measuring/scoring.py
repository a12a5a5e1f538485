"""Compares a candidate's logits with the reference's as they arrive, from any engine."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from quantledger.formats.scores import TokenScores
from quantledger.formats.token_ids import Tokens
from quantledger.kernels.divergence import INVERSE_TEMPERATURES, compare_rows, tempered_losses
from quantledger.schemas.metrics import WorstToken
from quantledger.stages.measuring.faults import require_finite
from quantledger.stages.measuring.forward import LogitChunk
from quantledger.stages.measuring.reference import Reference

WORST_TOKENS = 10
CONTEXT_TOKENS = 16


@dataclass(frozen=True)
class _Position:
    window: str
    position: int
    tokens: Tokens = field(repr=False)
    figures: np.void


class Scorer:
    """Takes every scored row once, in the order of the windows."""

    def __init__(self, reference: Reference, threads: int) -> None:
        self._reference, self._threads = reference, threads
        self._rows = 0
        self._figures: list[NDArray[np.void]] = []
        self._targets: list[Tokens] = []
        self._tempered_loss = np.zeros(len(INVERSE_TEMPERATURES))
        self._worst: list[_Position] = []

    def add(self, chunk: LogitChunk) -> None:
        rows = slice(self._rows, self._rows + len(chunk.logits))
        expected = self._reference.logits(rows)
        figures = compare_rows(expected, chunk.logits, chunk.targets, self._threads)
        require_finite(figures["kld"], expected, chunk.logits, chunk.place, chunk.position)
        if same := self._reference.identical_rows(rows, chunk.logits, figures["kld"]):
            exact = chunk.logits[same]
            figures[same] = compare_rows(exact, exact, chunk.targets[same], self._threads)

        self._rows = rows.stop
        self._figures.append(figures)
        self._targets.append(chunk.targets)
        self._tempered_loss += tempered_losses(chunk.logits, chunk.targets, self._threads).sum(0)
        self._worst += [
            _Position(chunk.window.name, chunk.position + row, chunk.tokens, figures[row])
            for row in np.argsort(-figures["kld"], kind="stable")[:WORST_TOKENS].tolist()
            if figures["kld"][row] > 0
        ]
        self._worst = heapq.nlargest(WORST_TOKENS, self._worst, key=lambda at: at.figures["kld"])

    def scores(self) -> TokenScores:
        figures = np.concatenate(self._figures)
        return TokenScores(
            kld=figures["kld"],
            reference_loss=figures["reference_loss"],
            candidate_loss=figures["candidate_loss"],
            top1=figures["reference_top"] == figures["candidate_top"],
            top5=figures["rank"] < 5,
            confidence=figures["confidence"],
            correct=figures["candidate_top"] == np.concatenate(self._targets),
            inverse_temperatures=INVERSE_TEMPERATURES,
            tempered_loss=self._tempered_loss / self._rows,
        )

    def worst_tokens(self, piece: Callable[[int], bytes]) -> list[WorstToken]:
        def spell(*tokens: int) -> str:
            return b"".join(piece(int(token)) for token in tokens).decode(errors="replace")

        return [
            WorstToken(
                window=at.window,
                position=at.position,
                kld=at.figures["kld"],
                context=spell(*at.tokens[: at.position][-CONTEXT_TOKENS:]),
                token=spell(at.tokens[at.position]),
                reference_top=spell(at.figures["reference_top"]),
                candidate_top=spell(at.figures["candidate_top"]),
            )
            for at in self._worst
        ]
