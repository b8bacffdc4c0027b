"""The images and texts that a task logs, as files named media/<step>-<name>.png or .txt."""

import io
import math
import re
import textwrap
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from engine.errors import InputError
from engine.storage import files


def save(run_dir: Path, name: str, step: int, suffix: str, content: bytes) -> Path | None:
    """Write the file and return its path, unless a killed attempt has left the very same."""
    path = run_dir / "media" / f"{step:08}-{quote(name, safe=' ')}{suffix}"
    if path.exists() and path.read_bytes() == content:
        return None
    with files.writing(path):
        path.parent.mkdir(exist_ok=True)
    with files.atomic_write(path) as partial:
        partial.write_bytes(content)
    return path


def logged(run_dir: Path) -> list[Path]:
    """Return the images and texts in the order of their steps."""
    paths = sorted(run_dir.glob("media/*"))
    return sorted((p for p in paths if re.fullmatch(r"\d{8,}-.*\.(png|txt)", p.name)), key=step_of)


def step_of(path: Path) -> int:
    return int(path.name.partition("-")[0])


def summary(path: Path) -> dict[str, Any]:
    """Return a file as the fields of a TensorBoard summary value."""
    tag = unquote(path.stem.partition("-")[2])
    if path.suffix == ".png":
        return {"tag": tag, "image": {"encoded_image_string": path.read_bytes()}}
    # TensorBoard reads text as Markdown, in which an indented block stays as it is.
    text = textwrap.indent(path.read_text(encoding="utf-8"), "    ", lambda line: True)
    tensor = {"dtype": "DT_STRING", "string_val": [text.encode()]}
    return {"tag": tag, "tensor": tensor, "metadata": {"plugin_data": {"plugin_name": "text"}}}


def to_png(image: Any) -> bytes:
    """Encode a matplotlib figure, a PIL image, or a tensor or array of one or several images."""
    from PIL import Image

    png = io.BytesIO()
    if hasattr(image, "savefig"):
        image.savefig(png, format="png")
    else:
        (image if hasattr(image, "save") else Image.fromarray(_pixels(image))).save(png, "png")
    return png.getvalue()


def _pixels(image: Any) -> Any:
    """Return bytes as height x width x channels. Several images make a square grid."""
    import numpy as np

    if hasattr(image, "detach"):
        image = image.detach().cpu()
        image = image.float() if image.is_floating_point() else image  # NumPy lacks bfloat16
    batch = given = np.asarray(image)
    if batch.dtype.kind in "fb":
        batch = np.nan_to_num(batch).clip(0, 1) * 255.0
    batch = batch[(None,) * max(0, 4 - batch.ndim)].round().clip(0, 255).astype(np.uint8)
    if batch.ndim == 4 and batch.shape[1] in (1, 3, 4):
        batch = batch.transpose(0, 2, 3, 1)
    if given.ndim not in (2, 3, 4) or not given.size or batch.shape[3] not in (1, 3, 4):
        raise InputError(
            "log_image() takes [height, width], [channels, height, width] or a batch of those, "
            f"with 1, 3 or 4 channels first or last. It got {list(given.shape)}."
        )
    columns = math.ceil(math.sqrt(len(batch)))
    batch = np.pad(batch, [(0, -len(batch) % columns), (0, 0), (0, 0), (0, 0)])
    grid = np.vstack([np.hstack(list(row)) for row in batch.reshape(-1, columns, *batch.shape[1:])])
    return grid[..., 0] if grid.shape[2] == 1 else grid
