"""Note what the folder already holds, as it may with `cookiecutter -f`. None of it is removed."""

import json
import os
from pathlib import Path

existing = [
    os.fspath(path) for top in ("tasks", "configs", "docs") for path in Path(top).rglob("*")
]
existing += os.listdir()
Path(".before-generation.json").write_text(json.dumps(existing))
