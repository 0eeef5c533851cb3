"""A problem's `tests`, as a program that ends without an error only if they all pass.

Datasets write them as bare asserts, as a list of those (MBPP), as a `check(candidate)` (HumanEval),
or for pytest or unittest. Left as they are, the last three only define things, and would pass any
solution. So the calls are added here, and tests that would run nothing are refused.
"""

import ast
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from sft_core.base.errors import Unusable
from sft_core.data.formats.cells import as_structure, as_text

SOLUTION_MODULE = "solution"
"""Tests may import the solution under this name. They also share its globals."""

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_RUNNERS = ("unittest.main(", "pytest.main(")
# A solution could skip a test by raising `SkipTest`, so only a decorator may.
_RUN_CASES = """
import unittest as _unittest
_result = _unittest.TextTestRunner().run(_unittest.defaultTestLoader.loadTestsFromTestCase({0}))
assert _result.wasSuccessful() and all(
    hasattr(getattr(_case, _case._testMethodName), "__unittest_skip__")
    for _case, _ in _result.skipped
), "{0} has failed"
"""


class UnitTests(NamedTuple):
    imports: str
    """What the tests import besides the solution. If that fails, it is no solution's fault."""
    source: str


def unit_tests_of(cell: Any, entry_point: Any = None) -> UnitTests:
    """Raises `Unusable`. `entry_point` names the function that a `check` takes."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        cell = as_structure(cell, "list of tests")
    parts = cell if isinstance(cell, list | tuple) else [cell]
    if not (module := parsed("\n".join(as_text(each, "test") for each in parts))):
        raise Unusable("the tests are not Python")
    module = _WithoutRunners().visit(module)
    module.body += ast.parse("\n".join(_calls(module, as_text(entry_point, "entry_point")))).body
    run = (it for each in module.body if not _defines(each) for it in ast.walk(each))
    if not any(isinstance(each, ast.Assert | ast.Raise | ast.Call) for each in run):
        raise Unusable("the tests run nothing: they have no assert, and no function named test…")
    imports = [ast.unparse(each) for each in module.body if _imports_a_library(each)]
    return UnitTests("\n".join(imports), ast.unparse(module))


def parsed(source: str) -> ast.Module | None:
    """None if it is not Python. Nothing is run."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Such as of "\d".
            return ast.parse(source)
    except (SyntaxError, ValueError, MemoryError, RecursionError):
        return None


class _WithoutRunners(ast.NodeTransformer):
    """`unittest.main()` would look for the tests in another module, and then exit."""

    def visit_Expr(self, node: ast.Expr | ast.Raise) -> ast.AST:
        return ast.Pass() if any(each in ast.unparse(node) for each in _RUNNERS) else node

    visit_Raise = visit_Expr


def _calls(module: ast.Module, entry_point: str) -> Iterator[str]:
    """Of each test that the module does not call itself."""
    used = {each.id for each in ast.walk(module) if isinstance(each, ast.Name)}
    cases = {"TestCase"}
    for node in module.body:
        if isinstance(node, ast.ClassDef):
            if any(ast.unparse(base).endswith(tuple(cases)) for base in node.bases):
                cases.add(node.name)
                yield _RUN_CASES.format(node.name)
            elif node.name.startswith("Test"):
                yield from _calls_of_methods(node)
        elif not isinstance(node, _FUNCTIONS) or node.name in used:
            continue
        elif node.name == "check" and node.args.args:
            if not entry_point.isidentifier():
                raise Unusable("the tests have a check(candidate), but the row has no entry_point")
            yield f"check({entry_point})"
        elif node.name.startswith(("test", "check")):
            yield _call(node, node.name, arguments=0)


def _calls_of_methods(owner: ast.ClassDef) -> Iterator[str]:
    methods = {each.name: each for each in owner.body if isinstance(each, _FUNCTIONS)}
    for name in (each for each in methods if each.startswith("test")):
        yield f"_case = {owner.name}()"
        for each in filter(methods.get, ("setup_method", name)):
            yield _call(methods[each], f"_case.{each}", arguments=1)


def _call(test: ast.FunctionDef | ast.AsyncFunctionDef, name: str, arguments: int) -> str:
    if len(test.args.args) - len(test.args.defaults) > arguments:
        raise Unusable(f"a test takes arguments, as for a fixture of pytest: {test.name}")
    is_async = isinstance(test, ast.AsyncFunctionDef)
    return f"__import__('asyncio').run({name}())" if is_async else f"{name}()"


def _defines(node: ast.stmt) -> bool:
    return isinstance(node, (*_FUNCTIONS, ast.ClassDef))


def _imports_a_library(node: ast.stmt) -> bool:
    if isinstance(node, ast.ImportFrom):
        return node.module != SOLUTION_MODULE
    return isinstance(node, ast.Import) and all(it.name != SOLUTION_MODULE for it in node.names)
