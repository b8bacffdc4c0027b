from pathlib import Path

import pytest

from engine.script.program import Imports

HELPER = "import os\nfrom torch import nn\ndef set_up():\n    os.environ['A'] = '1'\n"


@pytest.mark.parametrize(
    ("source", "early", "late"),
    [
        ("import json, yaml\nimport helper\nimport numpy", ["yaml", "torch.nn", "numpy"], []),
        ("import helper\nhelper.set_up()\nimport numpy, torch", ["torch.nn"], ["numpy"]),
        ("def main():\n    import numpy\nif False:\n    import yaml", [], []),
        ("def main():\n    os.environ.update(A='1')\n    import numpy", [], ["numpy"]),
        ("import sys\nsys.path.insert(0, 'vendor')\nimport numpy", [], []),
        ("import rich", ["yaml"], []),  # the program's own rich/
        ("import numpy\n(", [], []),
    ],
)
def test_only_imports_that_nothing_before_them_can_change_are_made_early(source, early, late):
    Path("helper.py").write_text(HELPER)
    Path("rich").mkdir()
    Path("rich/__init__.py").write_text("from . import inner")
    Path("rich/inner.py").write_text("import yaml")
    Path("main.py").write_text(source)
    found = Imports.of(Path("main.py"))
    assert (found.early, sorted(found.late)) == (early, late)
