"""Input that would take all of a host's time or memory is refused, by a limit that is named."""

import gzip
import json
import subprocess
import sys

import pytest

from sft_core.base.errors import BadInput, Unusable
from sft_core.config.layers import load_yaml
from sft_core.config.recipe import Request, parse_assignments, resolve
from sft_core.data.prompt_template import render_prompt, variables_of
from tests.support.pipeline import ROOT

DOUBLING = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(28))
MERGING = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}, *a{n}]}}\n" for n in range(14)
)
RECIPES = {
    "aliases": DOUBLING,
    "merges": MERGING,
    "a long text, often": f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 100}]",
    "itself": "data: {path: &a [*a]}",
    "deep": "a: " + "[" * 5000,
    "deep by alias": "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99)),
    "large": "#" * 2_000_000,
}


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_has_limits_in_a_file_and_on_the_command_line(tmp_path, name):
    (file := tmp_path / "a.yaml").write_text(RECIPES[name])

    with pytest.raises(BadInput, match=r"a\.yaml is refused: .*limit of \d"):
        resolve(Request(recipe=str(file)))
    with pytest.raises(BadInput, match=r"train\.extra is refused: .*limit of \d"):
        parse_assignments([f"train.extra={RECIPES[name]}"])


def test_ordinary_aliases_and_merges_work():
    assert load_yaml("a: &a {x: [1]}\nb: {<<: *a, y: *a}")["b"] == {"x": [1], "y": {"x": [1]}}


@pytest.mark.parametrize(
    "template",
    [
        "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ question * 10 ** 10 }}",
        "{{ question | center(10 ** 10) }}",
        "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
        "{{ question }}" * 9000,
    ],
    ids=["loops", "power", "repeat", "filter", "recursion", "output"],
)
def test_a_prompt_template_has_limits(template):
    with pytest.raises(BadInput, match=r"data\.prompt_template may take 2 seconds and 512 MB"):
        variables_of(template + "{{ question }}")
        render_prompt(template + "{{ question }}", {"question": "q" * 1000})


def test_within_them_it_may_use_all_of_jinja():
    template = "{% for step in steps %}{{ loop.index }}. {{ step | upper }}\n{% endfor %}"

    assert variables_of(template) == ("steps",)
    assert render_prompt(template, {"steps": ["é", "{{ b }}"]}) == "1. É\n2. {{ B }}\n"
    with pytest.raises(Unusable, match="'steps' is undefined"):
        render_prompt(template, {})


_READ = """
import json, sys
from pathlib import Path
from sft_core.base.errors import BadInput
from tests.support.reading import read

def peak():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) >> 10

before, said = peak(), {}
for file in map(Path, sys.argv[1:]):
    try:
        said[file.name] = str(read(file)[-1])[:200]
    except BadInput as error:
        said[file.name] = str(error)
print(json.dumps([said, peak() - before]))
"""
BOMBS = {
    "cell.csv.gz": ("prompt,response\np,", "x"),
    "header.csv.gz": ("", "x"),
    "cells.csv.gz": ("prompt,response\n", '"' + "x" * 1000 + '\n",'),
    "text.json.gz": ('[{"prompt": "', "x"),
    "object.json.gz": ('{"prompt": "', "x"),
    "texts.json.gz": ('[{"prompt": [', '"' + "x" * 100 + '",'),
    "line.jsonl.gz": ('{"prompt": "p", "response": "r"}\n{"prompt": "', "x"),
}


def test_a_compressed_row_of_a_gigabyte_is_refused_in_little_memory(tmp_path):
    for name, (start, filling) in BOMBS.items():
        member = gzip.compress((filling * (10_000_000 // len(filling))).encode())
        (tmp_path / name).write_bytes(gzip.compress(start.encode()) + member * 100)
    command = [sys.executable, "-c", _READ, *(tmp_path / name for name in BOMBS)]
    said, megabytes = json.loads(subprocess.check_output(command, cwd=ROOT))

    assert [name for name in BOMBS if ",000,000 characters" not in said[name]] == []
    assert megabytes < 300
