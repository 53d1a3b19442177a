"""The identity of source code: a module's text and that of the modules it imports.

Nothing is imported for this, so a finished job is recognised without loading torch.
"""

import ast
import hashlib
import sys
import sysconfig
from collections.abc import Iterable
from functools import cache
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path

from vfl_repro.support.cache import digest

PACKAGE = "vfl_repro"
# Our code that computes no result: plumbing, views, and readers, whose output is hashed instead.
INERT = (
    "analysis",
    "data",
    "errors",
    "records",
    "studies.runner",
    "studies.job",
    "studies.configs",
    "studies.messages",
    "studies.sweeps",
    "studies.identity",
    "support",
)
NOT_INERT = ("analysis.statistics", "support.randomness", "support.runtime")

# A module runs the text that it was loaded from, whatever its file holds by now.
_loaded_text: dict[str, tuple[ModuleSpec | None, bytes]] = {}


class Unidentifiable(Exception):
    """What cannot be identified is never cached. The message says what it is."""


def is_ours(module: str) -> bool:
    return module.partition(".")[0] == PACKAGE


def code_identity(modules: Iterable[str]) -> str:
    """A hash of these modules and their imports, blind to comments, docstrings and layout.

    Our modules lead to ours. A user's lead to the user's others, and to libraries' versions.
    """
    roots = list(modules)
    packages = {name.partition(".")[0] for name in roots}
    found: dict[str, str] = {}
    waiting = list(roots)
    while waiting:
        name = waiting.pop()
        if name in found:
            continue
        package = name.partition(".")[0]
        if package not in packages and (version := library_version(package)):
            found[package] = version
            continue
        spec = locate(name)
        if spec is None or spec.origin is None:
            if name in roots and not (spec and spec.submodule_search_locations):
                raise Unidentifiable(f"the source of {name} cannot be found")
            continue  # a name inside a module, a namespace package, or an optional import
        found[name], imports = _parsed(_text(name, spec), spec.parent or "", spec.origin)
        if is_ours(name):
            waiting += [one for base, names in imports for one in _own_import(base, *names)]
        else:
            named = [name, *(f"{base}.{n}" for base, names in imports for n in names or [""])]
            waiting += [parent for one in named for parent in _lineage(one) if not is_ours(parent)]
    return digest(found)


@cache
def library_version(package: str) -> str | None:
    """None for the user's own code: what lies outside site-packages, or came from a folder."""
    if package in sys.stdlib_module_names:
        return "standard library"
    spec = locate(package)
    places = [*(spec.submodule_search_locations or [str(spec.origin)])] if spec else []
    installed = {"site-packages", "dist-packages", Path(sysconfig.get_path("purelib")).name}
    if package == PACKAGE or not any(installed & set(Path(p).parts) for p in places):
        return None
    # Listing every distribution takes a second, and most are named after their package.
    found = [*metadata.distributions(name=package)] or [
        metadata.distribution(name) for name in _distributions().get(package, ())
    ]
    if not found or "dir_info" in (found[0].read_text("direct_url.json") or ""):
        return None
    return " ".join(one.version for one in found)


_distributions = cache(metadata.packages_distributions)


def locate(name: str) -> ModuleSpec | None:
    if module := sys.modules.get(name):
        if module.__spec__ is None and (file := getattr(module, "__file__", None)):
            return ModuleSpec(name, None, origin=file)  # a script
        return module.__spec__
    parent, _, last = name.rpartition(".")
    if not parent:
        return find_spec(name) if name.isidentifier() else None
    folders = getattr(locate(parent), "submodule_search_locations", None)
    found = PathFinder.find_spec(last, list(folders)) if folders else None
    if found:
        found.name = name
    return found


def _text(name: str, spec: ModuleSpec) -> bytes:
    origin = str(spec.origin)
    module = sys.modules.get(name)
    loaded = module.__spec__ if module else None
    before, text = _loaded_text.get(origin, (None, None))
    if text is None or module is None or (before is not None and before is not loaded):
        try:
            text = Path(origin).read_bytes()
        except OSError as error:
            raise Unidentifiable(f"the source of {name} cannot be read") from error
    _loaded_text[origin] = (loaded, text)
    return text


Imports = list[tuple[str, list[str]]]


@cache
def _parsed(text: bytes, package: str, origin: str) -> tuple[str, Imports]:
    """A module's hash, and each module that it imports with the names that it takes from it."""
    if not origin.endswith(".py"):
        return hashlib.sha256(text).hexdigest(), []
    imports: Imports = []
    try:
        tree = ast.parse(text)
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                imports += [(alias.name, []) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), package)
                imports.append((base, [alias.name for alias in node.names]))
            elif isinstance(node, ast.Call) and _imports_by_name(node):
                imports.append((ast.literal_eval(node.args[0]), []))
            elif (
                isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
                and ast.get_docstring(node) is not None
            ):
                del node.body[0]
    except (SyntaxError, ValueError, ImportError) as error:
        raise Unidentifiable(f"the imports of {origin} cannot be followed") from error
    return digest(ast.unparse(tree)), imports


def _imports_by_name(call: ast.Call) -> bool:
    called = getattr(call.func, "attr", None) or getattr(call.func, "id", None)
    return called in ("import_module", "__import__") and bool(call.args)


def _lineage(name: str) -> list[str]:
    parts = name.strip(".").split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts) + 1)]


def _computes(name: str) -> bool:
    own = {one.removeprefix(f"{PACKAGE}.") for one in _lineage(name)}
    return is_ours(name) and (not own.intersection(INERT) or bool(own.intersection(NOT_INERT)))


@cache
def _own_import(base: str, *names: str) -> list[str]:
    """A package's exports may load on first use, so taking one stands for all its modules."""
    if not is_ours(base) or base == PACKAGE:
        return []
    modules = [base]
    if getattr(locate(base), "submodule_search_locations", None):
        inner = [f"{base}.{name}" for name in names]
        modules = inner if all(map(locate, inner)) else modules_of(base)
    return list(filter(_computes, modules))


def modules_of(package: str) -> list[str]:
    """One of our packages, and all that it holds."""
    folder = Path(__file__).parents[2].joinpath(*package.split("."))
    paths = (path.relative_to(folder).with_suffix("") for path in folder.rglob("*.py"))
    return [".".join([package, *path.parts]).removesuffix(".__init__") for path in paths]
