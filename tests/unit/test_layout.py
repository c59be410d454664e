"""The shape of the source. `lint-imports` checks its layers."""

import ast
from collections import Counter
from pathlib import Path

from worldengine.family import installed_models

ROOT = Path(__file__).parents[2]
SOURCE = {
    path.relative_to(ROOT): list(ast.walk(ast.parse(path.read_bytes())))
    for folder in ("worldengine", "server")
    for path in (ROOT / folder).rglob("*.py")
}


def test_the_library_has_few_top_level_parts():
    parts = {path.parts[1] for path in SOURCE if path.parts[0] == "worldengine"}
    assert len(parts - {"__init__.py"}) <= 16


def test_only_a_family_knows_its_models_names():
    names = set(installed_models(with_folder_models=True))
    constants = {name.upper().replace("-", "_") for name in names}
    for path, nodes in SOURCE.items():
        if not path.is_relative_to("worldengine/models"):
            examples = (n for n in nodes if isinstance(n, ast.keyword) and n.arg == "examples")
            shown = {inner for example in examples for inner in ast.walk(example)}
            texts = {n.value for n in nodes if isinstance(n, ast.Constant) and n not in shown}
            imported = {n.name for n in nodes if isinstance(n, ast.alias)}
            assert not (texts & names | imported & constants), path


def test_no_two_public_classes_share_a_name():
    modules = (nodes[0].body for nodes in SOURCE.values())
    counts = Counter(n.name for body in modules for n in body if isinstance(n, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1 and name[0] != "_"] == []
