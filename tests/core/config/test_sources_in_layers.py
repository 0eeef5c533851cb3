"""`data.sources` among the layers of a recipe."""

import json

import pytest

from sft_core.base.errors import BadInput
from sft_core.config.recipe import Request, parse_assignments, resolve

MIX = {"a": "a.jsonl", "b": {"path": "owner/b", "revision": "v1", "weight": 2}}


@pytest.fixture
def resolved(tmp_path):
    def run(*assignments, data=None, parent="quirky", **options):
        file = tmp_path / "mine.yaml"
        file.write_text(json.dumps({"extends": parent, "data": data or {"sources": MIX}}))
        overrides = parse_assignments(list(assignments))
        return resolve(Request(recipe=str(file), overrides=overrides, **options), tmp_path)

    return run


@pytest.mark.parametrize("demo", [False, True])
def test_sources_replace_the_path_and_splits_of_the_recipe_they_extend(resolved, tmp_path, demo):
    data = resolved(demo=demo).recipe.data

    assert data.locations == (str(tmp_path / "a.jsonl"), "owner/b")
    assert data.splits.validation is None


def test_a_later_path_replaces_the_sources(resolved, tmp_path):
    (tmp_path / "parent.yaml").write_text(json.dumps({"extends": "chat", "data": {"sources": MIX}}))
    by_option = resolve(Request(recipe="parent.yaml", data="x.csv"), tmp_path)
    by_child = resolved(data={"path": "x.csv"}, parent="parent.yaml")

    assert by_option.recipe.data.locations == (str(tmp_path / "x.csv"),)
    assert by_child.recipe.data.locations == (str(tmp_path / "x.csv"),)


def test_another_weight_faces_the_champion_and_other_files_are_a_trial(resolved):
    assert resolved("data.sources.a.weight=3").track == "mine"
    assert resolved("data.sources.a.path=c.jsonl").track.startswith("mine-trial-")
    assert resolved("data.sources.b=null").track.startswith("mine-trial-")


def test_a_revision_belongs_to_the_path_that_it_was_written_for(resolved):
    source = resolved("data.sources.b.path=owner/c").recipe.data.sources["b"]

    assert (source.revision, source.weight) == (None, 2)


def test_a_source_falls_back_on_the_keys_of_data(resolved):
    own = {"path": "b.csv", "columns": {"statement": "s"}, "where": {}, "encoding": "utf-8"}
    shared = {
        "columns": {"statement": "t"},
        "label": "x > 0",
        "where": {"x": 1},
        "encoding": "cp1252",
    }
    data = resolved(data=shared | {"sources": {"a": "a.csv", "b": own}}).recipe.data
    a, b = (source.in_place_of(data) for source in data.sources.values())

    assert (a.columns, a.label, a.where, a.encoding) == (
        {"statement": "t"},
        "x > 0",
        {"x": (1,)},
        "cp1252",
    )
    assert (b.columns, b.label, b.where, b.encoding) == ({"statement": "s"}, None, {}, "utf-8")


def test_a_source_or_a_column_may_be_named_by_a_number(resolved):
    data = resolved("data.sources={2024: {path: c.csv, where: {1: x}}}").recipe.data

    assert data.sources["2024"].where == {"1": ("x",)}


def test_a_signature_in_a_sources_url_is_concealed(resolved):
    recipe = resolved(data={"sources": {"a": "https://example.org/a.csv?sig=SECRET"}}).recipe

    assert "SECRET" not in recipe.model_dump_json()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"sources": {"a": {"path": "a", "weight": -1}}}, "data.sources.a.weight: -1 should be"),
        ({"sources": {"a": {"path": "a", "wieght": 1}}}, "Did you mean data.sources.a.weight"),
        ({"sources": {"a": {"weight": 1}}}, "data.sources.a.path is missing"),
        ({"sources": {"a": {"path": "a", "weight": 0}}}, "every weight is 0"),
        ({"sources": {"a b": "a"}}, "data.sources.a b"),
        ({"sources": {"a": "a"}, "path": "b"}, "both set"),
        ({"sources": {"a": "a"}, "revision": "v1"}, "data.revision belongs to one source"),
        ({"sources": {"a": {"path": "a", "label": "FILL_IN"}}}, "data.sources.a.label is still"),
    ],
)
def test_a_mistake_names_the_source_and_the_key(resolved, data, message):
    with pytest.raises(BadInput, match=message):
        resolved(data=data)
