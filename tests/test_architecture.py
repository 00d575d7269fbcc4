import ast
import graphlib
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

import tftrace

PACKAGE = Path(tftrace.__file__).parent
# What each layer may import besides itself and the package's top-level leaves.
ALLOWED = {
    "_log": set(),
    "_state": {"_log"},
    "_explain": {"_log"},
    "_render": {"_log", "_explain"},
    "_compat": {"_state"},
    "_graphs": {"_log", "_state", "_compat"},
    "_witness": {"_log", "_state", "_compat", "_graphs"},
    "_capture": {"_log", "_state", "_compat", "_graphs", "_witness"},
    "_replay": {"_log", "_state", "_compat", "_graphs", "_witness"},
    "_reproduce": {"_log", "_explain", "_compat", "_graphs", "_witness", "_replay"},
    "_repeat": {"_log", "_state", "_explain", "_compat", "_deferred", "_program", "_record"},
}
WITHOUT_TENSORFLOW = ("_log", "_state", "_explain", "_render")


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", ALLOWED)
def test_imports_go_one_way(layer):
    imported = {name for path in (PACKAGE / layer).rglob("*.py") for name in imports_of(path)}
    inner = {name.split(".")[1] for name in imported if name.startswith("tftrace.")}
    assert inner - {layer, "_child", "_errors", "_interrupts", "_version"} <= ALLOWED[layer]
    if layer in WITHOUT_TENSORFLOW:
        assert not [name for name in imported if name.split(".")[0] in ("tensorflow", "keras", "tf_keras")]


def test_the_engine_of_replay_knows_no_experiment():
    known = {"arrays", "limits"}
    for folder in ("ops", "sandbox", "outcomes", "running"):
        known.add(folder)
        imported = {name for path in (PACKAGE / "_replay" / folder).glob("*.py") for name in imports_of(path)}
        parts = {name.split(".")[2] for name in imported if name.startswith("tftrace._replay.")}
        assert parts and parts <= known


def module_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


def test_no_files_import_each_other_in_a_circle():
    """Imports inside a function, and those that only a type checker makes, count too."""
    paths = {module_of(path): path for path in PACKAGE.rglob("*.py")}
    needs = {}
    for module, path in paths.items():
        imported = {name if name in paths else name.rpartition(".")[0] for name in imports_of(path)}
        needs[module] = imported & paths.keys() - {module}
    assert sum(map(len, needs.values())) > len(paths)
    graphlib.TopologicalSorter(needs).prepare()


def test_no_two_public_classes_share_a_name():
    homes = defaultdict(list)
    for path in PACKAGE.rglob("*.py"):
        for node in ast.parse(path.read_text(encoding="utf-8")).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                homes[node.name].append(module_of(path))
    assert homes and {name: modules for name, modules in homes.items() if len(modules) > 1} == {}


def test_only_compat_imports_private_parts():
    outside = [path for path in PACKAGE.rglob("*.py") if path.parent.name != "_compat"]
    private = ("tensorflow.python", "tensorflow.core", "keras.src", "tf_keras.src")
    assert [(path.name, name) for path in outside for name in imports_of(path) if name.startswith(private)] == []


def test_importing_the_package_imports_no_tensorflow():
    program = "import sys, tftrace; tftrace.record(); sys.exit('tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
