"""Loading the modules in which users define rules."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from aps.base.errors import UsageError
from aps.spec.optimizers import BUILT_IN
from aps.spec.rules import Rule


def load(plugin: str) -> list[type[Rule]]:
    """The rules of a module, which is given by its name or its file."""
    try:
        module = _import_file(Path(plugin)) if plugin.endswith(".py") else _import_name(plugin)
    except Exception as error:  # it is the user's code, and can fail in any way
        raise UsageError(f"can't load plugin {plugin!r}: {type(error).__name__}: {error}") from None
    kinds = [value for value in vars(module).values() if isinstance(value, type)]
    if rules := [kind for kind in kinds if Rule in kind.__bases__ and kind not in BUILT_IN]:
        return rules
    raise UsageError(f"plugin {plugin!r} defines no rule; put @aps.rule(...) above a function")


def _import_name(name: str) -> ModuleType:
    sys.path.append("")  # the working folder, which a console script doesn't search
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    path = path.expanduser().resolve()
    spec = importlib.util.spec_from_file_location(f"aps_plugin_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    spec.loader.exec_module(module)
    return module
