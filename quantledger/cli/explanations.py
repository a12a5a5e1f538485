"""Prints what `explain` found."""

import json

from quantledger.cli import terminal
from quantledger.cli.single import Done
from quantledger.reports.text import Table
from quantledger.stages.explain import ExplainMetrics, Explanation


def show_explanation(done: Done, paths: list[str]) -> None:
    """`paths` are those of the reference and then of the candidates."""
    explanation = Explanation.model_validate_json(done.run.output_path(done.name).read_bytes())
    metrics = ExplainMetrics.model_validate(done.metrics)
    answers = [explanation.reference, *explanation.candidates]
    models = list(zip(paths, [metrics.reference, *metrics.candidates], answers, strict=True))
    if done.as_json:
        first, *rest = ({"path": path} | dict(run) | dict(answer) for path, run, answer in models)
        return terminal.emit(done.document() | {"reference": first, "candidates": rest})
    ranks = zip(*(answer.next_tokens for answer in answers), strict=True)
    rows = [
        [str(rank), *(f"{token.probability:6.1%} {_quoted(token.text)}" for token in tokens)]
        for rank, tokens in enumerate(ranks, 1)
    ]
    terminal.table(Table(["Next token", *paths], rows))
    for index, (path, run, answer) in enumerate(models):
        follows = f"; the first {run.follows_reference} are the reference's" if index else ""
        terminal.say(f"{path}: loop score {run.loop_score:.2f} over {run.tokens} tokens{follows}.")
        for line in answer.continuation.split("\n"):
            terminal.say(f"  │ {line.expandtabs()}")
    return None


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
