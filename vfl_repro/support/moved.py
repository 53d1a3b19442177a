"""Released import paths whose code now lies elsewhere. Stored configs name them too."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "vfl_repro.leakage.cafe": "vfl_repro.leakage.inversions.cafe",
    "vfl_repro.leakage.checkpoint": "vfl_repro.support.checkpoint",
    "vfl_repro.leakage.layouts": "vfl_repro.federation.layouts",
    "vfl_repro.leakage.single_batch": "vfl_repro.leakage.inversions.single_batch",
    "vfl_repro.leakage.solve": "vfl_repro.leakage.inversions.solve.method",
    "vfl_repro.models.federation": "vfl_repro.federation.modules",
}


class MovedModules:
    """An import hook that answers an old path with the very module at the new one."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])
