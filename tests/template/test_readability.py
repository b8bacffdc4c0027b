import ast

import pytest

from harness import TEMPLATE


@pytest.mark.parametrize("package", ["task", "training", "runner"])
def test_every_public_class_and_function_has_a_docstring(package):
    def undocumented(parent):
        for node in parent.body:
            if isinstance(node, ast.ClassDef | ast.FunctionDef) and not node.name.startswith("_"):
                yield from [] if ast.get_docstring(node) else [node.name]
                yield from undocumented(node) if isinstance(node, ast.ClassDef) else []

    paths = list((TEMPLATE / "engine" / package).rglob("*.py"))
    assert paths and not [name for p in paths for name in undocumented(ast.parse(p.read_text()))]
