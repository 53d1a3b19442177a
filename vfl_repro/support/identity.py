"""The identity of source code and of files: hashes that change whenever those do.

Our own code counts by layer: a package whole, with the packages that it imports. A user's code
counts module by module, with the user's other modules that it imports and its libraries' versions.
Nothing is imported for this, so a finished job is recognised without loading torch.
"""

import ast
import hashlib
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import cache
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path

from vfl_repro.support.cache import digest
from vfl_repro.support.files import sha256

PACKAGE = "vfl_repro"
SOURCE = Path(__file__).parents[1]
# Layers that compute take their intervals from `analysis`. So that they do not depend on its pages
# and plots too, each of its modules and folders counts as a layer of its own.
DIVIDED = "analysis"
# Parsing all our source takes seconds. Our imports are absolute, so this finds the same ones.
OUR_IMPORT = re.compile(rf"^ *(?:from|import) ({PACKAGE}[\w.]*)", re.MULTILINE)

# Of one file or folder that a setting names. Beyond these, hashing could cost more than it saves.
MAX_BYTES = 4 * 2**30
MAX_FILES = 20_000

# A module runs the text that it was loaded from, whatever its file holds by now.
_loaded_text: dict[str, tuple[ModuleSpec | None, bytes]] = {}
_distributions = cache(metadata.packages_distributions)


class Unidentifiable(Exception):
    """What cannot be identified is never cached. The message says what it is."""


def is_ours(module: str) -> bool:
    return module.partition(".")[0] == PACKAGE


def texts_in(settings: object, key: str = "") -> Iterator[tuple[str, str]]:
    """Every text and path among nested settings, with its key."""
    if isinstance(settings, str | Path):
        yield key, str(settings)
    elif isinstance(settings, dict):
        for name, item in settings.items():
            yield from texts_in(item, str(name))
    elif isinstance(settings, list | tuple):
        for item in settings:
            yield from texts_in(item, key)


def content_of(text: str, folders: bool = True) -> str | None:
    """A hash of the file or folder that a text names, or None if it names none."""
    path = os.path.expanduser(text)  # noqa: PTH111 (unlike pathlib, os.path accepts any text)
    if not (os.path.isfile(path) or (folders and os.path.isdir(path))):  # noqa: PTH112, PTH113
        return None
    try:
        files = _files_in(Path(path))
        return digest({file.relative_to(path).as_posix(): sha256(file) for file in files})
    except OSError as error:
        raise Unidentifiable(f"{text} cannot be read") from error


def _files_in(root: Path) -> list[Path]:
    paths = [root]
    size = 0
    for path in paths:  # which grows
        if path.is_dir() and path.name != "__pycache__":
            paths += path.iterdir()
        elif path.is_file():
            size += path.stat().st_size
        if size > MAX_BYTES or len(paths) > MAX_FILES:
            limits = f"{MAX_BYTES // 2**30} GiB or {MAX_FILES:,} files"
            raise Unidentifiable(f"{root} holds more than {limits}")
    return [path for path in paths if path.is_file()]


def code_identity(modules: Iterable[str]) -> str:
    """A hash of the code in these modules, and of the code that they import."""
    names = set(modules)
    ours = {name for name in names if is_ours(name)}
    layers = {layer: _read_layer(layer)[0] for layer in layers_under(ours)}
    return digest(layers, _users_code(names - ours))


def package_identity(without: str) -> str:
    """A hash of all our code but one layer."""
    return digest({layer: _read_layer(layer)[0] for layer in _layers() if layer != without})


def layers_under(modules: Iterable[str]) -> set[str]:
    """The layers that hold these modules of ours, and all that those layers import."""
    found: set[str] = set()
    waiting = list(modules)
    while waiting:
        for layer in _layers_of(waiting.pop()):
            if layer not in found:
                found.add(layer)
                waiting += _read_layer(layer)[1]
    return found


@cache
def _layers() -> dict[str, list[Path]]:
    """Each layer's files."""
    layers: dict[str, list[Path]] = {}
    for path in SOURCE.rglob("*.py"):
        names = path.relative_to(SOURCE).with_suffix("").parts
        depth = 2 if names[0] == DIVIDED else 1
        layers.setdefault(".".join([PACKAGE, *names[:depth]]), []).append(path)
    return layers


def _layers_of(module: str) -> list[str]:
    """The layer that holds a module, or all the layers that a package holds."""
    return [
        layer
        for layer in _layers()
        if f"{module}.".startswith(f"{layer}.") or layer.startswith(f"{module}.")
    ]


@cache
def _read_layer(layer: str) -> tuple[str, set[str]]:
    """A layer's hash, and the modules of ours that it imports."""
    texts = {
        path.relative_to(SOURCE).as_posix(): path.read_text(encoding="utf-8")
        for path in _layers()[layer]
    }
    imported = {module for text in texts.values() for module in OUR_IMPORT.findall(text)}
    return digest(texts), imported


def _users_code(roots: set[str]) -> dict[str, str]:
    """The hash of each module of the user's that `roots` lead to, and each library's version."""
    packages = {name.partition(".")[0] for name in roots}
    found: dict[str, str] = {}
    waiting = list(roots)
    while waiting:
        name = waiting.pop()
        if name in found or is_ours(name):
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
        for module in [name, *imports]:
            waiting += _lineage(module)
    return found


@cache
def library_version(package: str) -> str | None:
    """None for the user's own code: what lies outside site-packages, or came from a folder."""
    if package in sys.stdlib_module_names:
        return "standard library"
    spec = locate(package)
    if package == PACKAGE or spec is None:
        return None
    places = spec.submodule_search_locations or [str(spec.origin)]
    installed = {"site-packages", "dist-packages", Path(sysconfig.get_path("purelib")).name}
    if not any(installed.intersection(Path(place).parts) for place in places):
        return None
    # Listing every distribution takes a second, and most are named after their package.
    found = list(metadata.distributions(name=package))
    if not found:
        found = [metadata.distribution(name) for name in _distributions().get(package, ())]
    if not found or "dir_info" in (found[0].read_text("direct_url.json") or ""):
        return None
    return " ".join(distribution.version for distribution in found)


def locate(name: str) -> ModuleSpec | None:
    """Where a module lies, found without importing it or its parents."""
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
    reloaded = before is not None and before is not loaded
    if text is None or module is None or reloaded:
        try:
            text = Path(origin).read_bytes()
        except OSError as error:
            raise Unidentifiable(f"the source of {name} cannot be read") from error
    _loaded_text[origin] = (loaded, text)
    return text


@cache
def _parsed(text: bytes, package: str, origin: str) -> tuple[str, list[str]]:
    """A module's hash, blind to comments, docstrings and layout, and the names that it imports."""
    if not origin.endswith(".py"):
        return hashlib.sha256(text).hexdigest(), []
    imports: list[str] = []
    try:
        tree = ast.parse(text)
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                imports += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), package)
                imports += [f"{base}.{alias.name}" for alias in node.names]
            elif isinstance(node, ast.Call) and _imports_by_name(node):
                imports.append(ast.literal_eval(node.args[0]))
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
    """A module and the packages above it, all of which run when it is imported."""
    parts = name.strip(".").split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts) + 1)]
