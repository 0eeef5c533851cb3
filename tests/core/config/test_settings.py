"""Every setting is read somewhere, from an object of its own section's type.

The types are followed through annotations and assignments. That a value is read does not show that
it has the right effect, which the tests of each feature do.
"""

import ast
from collections import defaultdict
from typing import get_args

import pytest

from sft_core.base.frozen import Described
from sft_core.config.settings import Recipe
from tests.support.pipeline import ROOT

READ_BY_NAME = {
    # From a run record's JSON.
    "Recipe.keep", "Recipe.notify", "NotifySettings.webhook_env",
    # Copied into `DataSettings`.
    "NamedSource.encoding", "NamedSource.splits", "NamedSource.where",
    # Copied into `SampleSettings`.
    "ReasoningSettings.instruction", "ReasoningSettings.max_tokens",
    "ReasoningSettings.temperature", "ReasoningSettings.top_p", "ReasoningSettings.key_env",
}  # fmt: skip


def sections_in(annotation):
    if isinstance(annotation, type) and issubclass(annotation, Described):
        return {annotation}
    return {kind for each in get_args(annotation) for kind in sections_in(each)}


def sections_under(section):
    inner = (sections_in(field.annotation) for field in section.model_fields.values())
    return {section}.union(*(sections_under(each) for kinds in inner for each in kinds))


def declared(section, field):
    owner = next(each for each in section.__mro__ if field in each.__annotations__)
    return f"{owner.__name__}.{field}"


SECTIONS = sections_under(Recipe)
SETTINGS = {declared(section, field) for section in SECTIONS for field in section.model_fields}


def named_in(annotation):
    """The sections that an annotation names, or their subclasses."""
    names = {each.id for each in ast.walk(annotation) if isinstance(each, ast.Name)}
    names -= {base.__name__ for base in Described.__mro__}
    return {each for each in SECTIONS if names & {base.__name__ for base in each.__mro__}}


class Reads:
    """The settings that some modules read. A collection of sections counts as one of them."""

    def __init__(self, sources):
        trees = list(map(ast.parse, sources))
        self.members, self.found = defaultdict(set), set()
        for node in (node for tree in trees for node in ast.walk(tree)):
            if isinstance(node, ast.FunctionDef) and node.returns:
                self.members[node.name] |= named_in(node.returns)
            elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
                self.members[node.target.id] |= named_in(node.annotation)
        for top in (top for tree in trees for top in tree.body):
            self.read(top)

    def read(self, top):
        """One top-level function or class, whose variables are taken to share a scope."""
        self.variables = defaultdict(set, self=named_in(ast.Name(getattr(top, "name", ""))))
        for node in [*ast.walk(top)] * 3:  # A variable may be set from one that is set below it.
            if isinstance(node, ast.arg) and node.annotation:
                self.variables[node.arg] |= named_in(node.annotation)
            elif isinstance(node, ast.Assign):
                self.assign(node.targets[0], node.value)
            elif isinstance(node, ast.NamedExpr):
                self.assign(node.target, node.value)
            elif isinstance(node, ast.For | ast.comprehension):
                self.assign(node.target, node.iter)
            elif isinstance(node, ast.Attribute):
                owners = (it for it in self.types(node.value) if node.attr in it.model_fields)
                self.found |= {declared(each, node.attr) for each in owners}

    def assign(self, target, value):
        if not isinstance(target, ast.Tuple):
            self.variables[ast.unparse(target)] |= self.types(value)
            return
        values = value.elts if isinstance(value, ast.Tuple) else [value] * len(target.elts)
        for pair in zip(target.elts, values, strict=False):
            self.assign(*pair)

    def types(self, node):
        match node:
            case ast.Attribute(value, "but" | "get" | "items" | "values") | ast.Subscript(value):
                return self.types(value)
            case ast.Attribute(value, name):
                fields = [it.model_fields.get(name) for it in self.types(value)]
                own = [sections_in(field.annotation) for field in fields if field]
                others = self.variables[ast.unparse(node)] | self.members[name]
                return set().union(*own) if own else others
            case ast.Call(ast.Name(name)):
                return self.members[name]
            case ast.Call(value) | ast.NamedExpr(_, value):
                return self.types(value)
            case ast.BoolOp(_, values):
                return set().union(*map(self.types, values))
        return self.variables[ast.unparse(node)]


def test_every_setting_is_read_from_its_own_section():
    packages = ("sft_core", "tasks", "deployments")
    sources = (file.read_bytes() for name in packages for file in (ROOT / name).rglob("*.py"))

    assert SETTINGS - Reads(sources).found == READ_BY_NAME


@pytest.mark.parametrize(
    ("body", "found"),
    [
        ("return process.seed", set()),
        ("own = recipe.train; return own.seed", {"Recipe.train", "TrainSettings.seed"}),
    ],
)
def test_an_attribute_that_only_has_a_settings_name_is_no_read_of_it(body, found):
    assert Reads([f"def read(recipe: Recipe, process: Process): {body}"]).found == found
