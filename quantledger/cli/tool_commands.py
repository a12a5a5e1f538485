"""inspect, diff, patch and explain."""

import typer

app = typer.Typer()
