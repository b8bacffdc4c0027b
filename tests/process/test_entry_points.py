import pkgutil

import pytest

from engine.process import entry_points
from harness import TEMPLATE

NAMED = {name: value for name, value in vars(entry_points).items() if name.isupper()}


@pytest.mark.parametrize("name", NAMED)
def test_each_name_resolves(name):
    for target in [NAMED[name]] if isinstance(NAMED[name], str) else NAMED[name]:
        assert callable(pkgutil.resolve_name(target)) == (":" in target)


def test_no_other_module_names_one_of_the_engines_in_text():
    quoting = [p.name for p in TEMPLATE.glob("engine/**/*.py") if '"engine.' in p.read_text()]
    assert sorted(quoting) == ["__init__.py", "base.py", "entry_points.py"]  # base.py: `defines`
