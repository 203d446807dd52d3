"""Tests and benchmarks share `tests.fixtures`, and otherwise stay apart."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# The tests of a benchmark, and the package that they may import.
TESTS_OF_BENCHMARKS = {
    "tests/align/triton_program.py": "benchmarks.gpu",
    "tests/collapse": "benchmarks.collapse",
    "tests/doctor/test_unseen_score.py": "benchmarks.doctor.unseen",
    "tests/gpu/test_kit.py": "benchmarks",
}


def imports(path):
    """Yields the full name of all that a file imports, by a statement or by `import_module`."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module, names):
                yield from (f"{module}.{alias.name}" for alias in names)
            case ast.Call(ast.Attribute(attr="import_module"), [ast.Constant(name)]):
                yield name


def is_within(name, package):
    return f"{name}.".startswith(f"{package}.")


def crossings(folder, other):
    for path in (ROOT / folder).rglob("*.py"):
        if other in path.read_text("utf-8"):
            yield from ((path.relative_to(ROOT), name) for name in imports(path) if is_within(name, other))


def test_benchmarks_import_only_the_shared_fixtures():
    found = list(crossings("benchmarks", "tests"))
    assert found
    assert [(path, name) for path, name in found if not is_within(name, "tests.fixtures")] == []


def test_only_the_tests_of_a_benchmark_import_it():
    def is_allowed(path, name):
        return any(
            path.is_relative_to(tests) and is_within(name, package) for tests, package in TESTS_OF_BENCHMARKS.items()
        )

    found = list(crossings("tests", "benchmarks"))
    assert found
    assert [(path, name) for path, name in found if not is_allowed(path, name)] == []


@pytest.mark.parametrize("package", ["pytest", "verl", "ray"])
def test_make_gpu_imports_no_module_of_ours_that_needs(package):
    pending = list((ROOT / "benchmarks" / "gpu").rglob("*.py"))
    seen = set(pending)
    while pending:
        path = pending.pop()
        for name in imports(path):
            assert not is_within(name, package), path
            if name.startswith(("benchmarks.", "tests.")):
                module = ROOT.joinpath(*name.split("."))
                files = {module.with_suffix(".py"), module.parent.with_suffix(".py")}
                pending += [file for file in files - seen if file.exists()]
                seen |= files
    assert ROOT / "tests" / "fixtures" / "kernel_checks.py" in seen
