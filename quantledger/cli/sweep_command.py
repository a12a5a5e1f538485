"""The command `sweep`."""

from typing import Annotated, Any

import typer
from typer import Argument, Option

from quantledger.cli.help import examples
from quantledger.cli.options import RunOptions, Settings, runs_stages
from quantledger.errors import BadInput

app = typer.Typer()


@app.command(
    epilog=examples(
        "sweep healed.gguf --levels 1,4 --runs 2",
        "sweep --url http://127.0.0.1:8080 --api llama-server --levels 1,2,4",
    )
)
@runs_stages
def sweep(
    options: RunOptions,
    models: Annotated[
        list[str] | None, Argument(metavar="[MODEL]...", help="GGUFs, each run on each engine.")
    ] = None,
    url: Annotated[
        str | None,
        Option("--url", metavar="URL", help="Instead of MODEL: a server that is already running."),
    ] = None,
    api: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="With --url: openai (the default), llama-server or ollama. With MODEL, the engine"
            " to start: embedded (the default), llama-server or ollama; repeat it to compare.",
        ),
    ] = None,
    levels: Annotated[str, Option(metavar="N,N", help="Streams at once.")] = "1,2,4",
    runs: Annotated[
        int | None,
        Option(metavar="N", help="Scored runs of a level. By default 10 up to level 2, then 3."),
    ] = None,
    max_tokens: Annotated[
        int, Option(metavar="N", help="Tokens that each stream generates.")
    ] = 128,
    prompt_tokens: Annotated[str, Option(metavar="N,N", help="Prompt lengths.")] = "256",
    chat: Annotated[bool, Option("--chat", help="Use the chat template. Not comparable.")] = False,
    served_model: Annotated[
        str | None, Option(metavar="NAME", help="With --url: which of its models.")
    ] = None,
    tokenizer: Annotated[
        str | None, Option(metavar="MODEL", help="With --url: a GGUF to check its counts with.")
    ] = None,
    proxy: Annotated[bool, Option("--proxy", help="With --url: obey proxy variables.")] = False,
    settings: Settings = None,
) -> None:
    """Measure speed at several concurrency levels.

    It always measures anew, and exits 1 if a level is void. An API key is read from
    QUANTLEDGER_API_KEY.
    """
    from quantledger.cli import terminal
    from quantledger.cli.single import new_plan, single_stage
    from quantledger.schemas.speed import SweepMetrics

    if bool(models) == bool(url) or (url and len(api or ()) > 1):
        raise BadInput("Give either MODEL..., or --url URL with one --api.")
    plan = new_plan("sweep")
    engine: dict[str, Any] = {"url": url, "served_model": served_model, "proxy": proxy}
    table = {
        "models": list(dict.fromkeys(plan.each(models))),
        "engines": [engine | {"api": name} for name in api or ["openai" if url else "embedded"]],
        "tokenizer": tokenizer and plan.input(tokenizer),
        "levels": _numbers(levels, "--levels"),
        "prompt_tokens": _numbers(prompt_tokens, "--prompt-tokens"),
        "runs": runs,
        "max_tokens": max_tokens,
        "chat": chat,
    }
    with single_stage(plan, table, options, settings, always=True) as done:
        record = done.audit.fresh_record(done.name)
        if options.as_json:
            terminal.emit(done.document())
        else:
            terminal.figures(done.audit, in_full=True)
        if any(level.void for level in SweepMetrics.model_validate(record.metrics).levels):
            log = terminal.near(done.run.workspace.logs / f"{record.id}.log")
            terminal.mark("failed", f"A level is void. What the engine said is in {log}", err=True)
            raise typer.Exit(1)


def _numbers(text: str, option: str) -> list[int]:
    try:
        return [int(part) for part in text.replace(",", " ").split()]
    except ValueError:
        raise BadInput(f'{option} takes whole numbers with commas between, not "{text}".') from None
