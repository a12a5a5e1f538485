"""Finds a stage kind: a module of this package, or another package's entry point."""

import importlib
import importlib.util
import pkgutil
import re

from quantledger import stages
from quantledger.errors import BadInput
from quantledger.schemas.explain import suggest
from quantledger.stages.base import Stage

ENTRY_POINT_GROUP = "quantledger.stages"


def find_kind(kind: str) -> type[Stage]:
    found = _built_in(kind) or _installed(kind)
    if found is None:
        raise BadInput(f'unknown kind "{kind}".{suggest(kind, all_kinds())}')
    return found


def all_kinds() -> list[str]:
    from importlib.metadata import entry_points

    modules = [module.name for module in pkgutil.iter_modules(stages.__path__) if not module.ispkg]
    ours = [found.kind for module in modules if (found := _built_in(module))]
    return sorted({*ours, *entry_points(group=ENTRY_POINT_GROUP).names})


def _built_in(kind: str) -> type[Stage] | None:
    module = f"{stages.__name__}.{kind.replace('-', '_')}"
    if not re.fullmatch(r"[a-z][a-z0-9_-]*", kind) or importlib.util.find_spec(module) is None:
        return None
    return getattr(importlib.import_module(module), "KIND", None)


def _installed(kind: str) -> type[Stage] | None:
    from importlib.metadata import entry_points

    return next((point.load() for point in entry_points(group=ENTRY_POINT_GROUP, name=kind)), None)
