"""An engine as a plan describes it for a sweep."""

from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, model_validator

from quantledger.schemas.engine import EngineSettings
from quantledger.schemas.plan import Name
from quantledger.schemas.program import Argument, Program, VariableName
from quantledger.schemas.speed import Api

_ENDPOINTS = ("/completions", "/generate", "/chat", "/v1", "/api")
_READ_BY = {"llama-server": ("LLAMA_", "GGML_"), "ollama": ("OLLAMA_", "LLAMA_", "GGML_")}


def _root(url: str) -> str:
    """People paste a server's address with or without its scheme, `/v1` or a whole endpoint."""
    url = url.strip().rstrip("/")
    parts = urlsplit(url if "://" in url else f"http://{url}")
    if parts.username or parts.password or parts.query:
        raise ValueError("a URL is recorded, so it takes no password or query; see `api_key_env`")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("give an http or https URL, such as http://127.0.0.1:8080")
    path = parts.path
    for ending in _ENDPOINTS:
        path = path.removesuffix(ending)
    return f"{parts.scheme}://{parts.netloc}{path}"


def _lower(value: object) -> object:
    return value.lower().replace("_", "-") if isinstance(value, str) else value


class EngineTable(EngineSettings, coerce_numbers_to_str=True):
    name: Name | None = None
    api: Annotated[Api, BeforeValidator(_lower)] = "embedded"
    argv: list[Argument] = []
    env: dict[VariableName, Argument] = {}
    url: Annotated[str, AfterValidator(_root)] | None = None
    served_model: str | None = None
    api_key_env: VariableName = "QUANTLEDGER_API_KEY"
    proxy: bool = False

    @model_validator(mode="after")
    def _is_one_thing(self) -> Self:
        given = set(self.model_dump(exclude_defaults=True)) - {"name", "api"}
        if self.api == "embedded":
            what, allowed = "the embedded engine (see `api`)", set(EngineSettings.model_fields)
        elif self.url:
            what, allowed = "a server at a URL", {"url", "served_model", "api_key_env", "proxy"}
        else:
            what, allowed = f'a server that is started as "{self.api}"', {"argv", "env"}
            allowed |= {"api_key_env", "served_model"} if self.api == "openai" else {"api_key_env"}
        if given - allowed:
            raise ValueError(f"`{min(given - allowed)}` does not apply to {what}")
        command = " ".join([*self.argv, *self.env.values()])
        placed = self.argv and "{model}" in command and "{port}" in command
        if self.api == "openai" and not (self.url or placed):
            raise ValueError("give a `url`, or an `argv` that holds {model} and {port}")
        return self

    @property
    def label(self) -> str:
        return self.name or self.api

    def settings(self) -> EngineSettings:
        return EngineSettings(**self.model_dump(include=set(EngineSettings.model_fields)))

    def program(self) -> Program | None:
        if self.api == "embedded" or self.url:
            return None
        inherits = _READ_BY.get(self.api, ())
        return Program(argv=self.argv or [self.api], env=self.env, inherits=inherits)
