"""The order in which the packages may import one another, as in docs/architecture.md."""

import ast
from pathlib import Path

import sdefit

SOURCE = Path(sdefit.__file__).parent
LAYERS = [
    {"compute"},
    {"data"},
    {"terms"},
    {"model"},
    {"regression"},
    {"estimators"},
    {"decisions"},
    {"systems", "reference"},
    {"reporting"},
    {"plots", "adapters"},
    {"__init__"},
    {"cli"},
    {"__main__"},
]
RANK = {package: rank for rank, layer in enumerate(LAYERS) for package in layer}
# `SDE.report` and the type that it returns.
UPWARD = {
    ("model/sde.py", "sdefit.reporting.page.write_report"),
    ("model/sde.py", "sdefit.reporting.findings.Diagnosis"),
}


def package_of(name):
    first = (*name.split("."), "")[1]
    return first if first in RANK else "__init__"


def imports():
    """The file, its package and the full name, for each import from sdefit at any depth of a file."""
    for path in sorted(SOURCE.rglob("*.py")):
        file = path.relative_to(SOURCE)
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            assert not getattr(node, "level", 0), f"{file} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for name in (prefix + alias.name for alias in node.names):
                if name.split(".")[0] == "sdefit":
                    yield file.as_posix(), file.parts[0].removesuffix(".py"), name


def test_each_package_imports_only_those_before_it():
    upward = {
        (file, name)
        for file, package, name in imports()
        if package_of(name) != package and RANK[package_of(name)] >= RANK[package]
    }
    assert upward == UPWARD


def test_the_outer_packages_take_only_public_names_from_the_estimators():
    private = [
        (file, name)
        for file, package, name in imports()
        if package in ("reporting", "plots", "adapters", "cli")
        and package_of(name) in ("estimators", "regression")
        and name.rpartition(".")[2] not in sdefit.__all__
    ]
    assert not private
