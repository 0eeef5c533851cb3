"""Rules of the source that no linter has. `make lint` checks the layers, and circular imports."""

import ast
import re
from collections import defaultdict
from pathlib import Path

from sft_core.objectives import OBJECTIVES

ROOT = Path(__file__).parents[1]
PACKAGES = ("sft", "sft_core", "tasks", "flows", "deployments")
FILES = {
    str(file.relative_to(ROOT)): file.read_text()
    for package in PACKAGES
    for file in (ROOT / package).rglob("*.py")
}

KINDS = "|".join(type(each).__module__.rpartition(".")[2] for each in OBJECTIVES)
NAMES = "|".join(each.name for each in OBJECTIVES)
ASKING_THE_KIND = re.compile(
    rf"objectives(\.| import .*)\b({KINDS})\b"
    rf"|(?<!api )(?<!api\"\) )([=!]=| in) \(?\"({NAMES})\""
    r"|objective(\.name)? [=!]="
    r"|isinstance\([\w.]*objective"
    r"|form\.(labelled|verdicts|frame|kind [=!]=)"
    r"|\.gate\.name [=!]= \"|metric [=!]= \"(accuracy|loss_per_byte|pass_rate)"
)


def test_only_the_objectives_ask_what_kind_of_model_they_have():
    asking = {name for name, text in FILES.items() if ASKING_THE_KIND.search(text)}

    assert {str(Path(name).parent) for name in asking} == {"sft_core/objectives"}, asking


def test_no_class_name_has_two_meanings():
    places = defaultdict(list)
    for name, text in FILES.items():
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(name)

    assert {name: files for name, files in places.items() if len(files) > 1} == {}
