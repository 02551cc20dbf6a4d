"""Imports point one way, lazy ones and those for type checking included."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import gwkernels
from gwkernels.commands.cli import COMMANDS

ROOT = Path(gwkernels.__file__).parent
FILES = {
    ".".join(file.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): file
    for file in ROOT.rglob("*.py")
}
# A part of the package may import itself, and the parts in later rows.
LAYERS = [
    {"python -m"},
    {"commands"},
    {"analysis", "training"},
    {"gwkernels"},
    {"forecasting"},
    {"tasks"},
    {"engines"},
    {"model"},
    {"ops"},
    {"waveforms"},
    {"devices"},
    {"arrays", "constants", "files", "native"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def part(module):
    _, *names = module.split(".")
    if not names:
        return module
    return "python -m" if names[0] in COMMANDS or names[-1] == "__main__" else names[0]


def imported_by(module):
    """`gwkernels.__version__` is left out: it is set before any other module runs."""
    for node in ast.walk(ast.parse(FILES[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                if name != "gwkernels.__version__":
                    yield name if name in FILES else node.module


IMPORTS = {module: FILES.keys() & set(imported_by(module)) for module in FILES}


def test_there_is_no_circle():
    order = list(TopologicalSorter(IMPORTS).static_order())  # its error lists the circle
    assert order.index("gwkernels.model.config") < order.index("gwkernels")


def test_each_part_imports_only_those_below_it():
    upward = [
        f"{module} imports {other}"
        for module, others in IMPORTS.items()
        for other in others
        if part(other) != part(module) and DEPTH[part(other)] <= DEPTH[part(module)]
    ]
    assert not upward


def test_only_the_commands_parse_arguments_or_draw_progress_bars():
    users = {part(module) for module in FILES if {"argparse", "tqdm"} & set(imported_by(module))}
    assert users == {"commands"}


def test_help_does_not_import_torch():
    script = f"""
import contextlib, sys
from gwkernels.commands.cli import execute
for name in {COMMANDS}:
    with contextlib.suppress(SystemExit):
        execute(name, ["--help"])
sys.exit("torch" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("usage:")) == (0, len(COMMANDS)), done.stderr
