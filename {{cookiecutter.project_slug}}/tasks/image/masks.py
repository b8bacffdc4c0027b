"""Telling segmentation masks from the images that they lie beside."""

import re
from collections import Counter, defaultdict
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image

from tasks.image.config import Folder
from tasks.image.files import opened

_WORD = r"mask|seg(mentation|map|mask)?|gt|ground_?truth|label|anno(tation)?|roi|trimap"
_NAME = re.compile(rf"(?:^|[^a-z])(?:{_WORD})s?(?![a-z])[-_ .]?\d*")
SAMPLE = 9


def find_masks(data: Folder, names: list[str], notes: list[str]) -> set[str]:
    """Return the files that are named and drawn like masks, as photos of face masks are not."""
    if data.keep_masks or data.rules == 1:
        return set()
    stems = Counter(name.rpartition(".")[0] for name in names)
    suspects, others = defaultdict[object, list[str]](list), []
    for name in names:
        stem, _, suffix = name.rpartition(".")
        if word := _NAME.search(re.sub("(?<=[a-z])(?=[A-Z])", "_", stem).lower()):
            suspects[PurePosixPath(name).parent, word[0].rstrip("0123456789")].append(name)
        elif stems[stem] > 1 and suffix.lower() not in ("jpg", "jpeg"):  # It is 1.png beside 1.jpg.
            suspects[suffix].append(name)
        else:
            others.append(name)
    masks = {name for group in suspects.values() if _are_flat(data.path, group) for name in group}
    if masks and _are_flat(data.path, others or sorted({*names} - masks) or names):
        # Among drawings, only the name of another file, with the word added, gives a mask away.
        known = {stem.lower() for stem in stems}
        bare = {name: _NAME.subn("", name.rpartition(".")[0].lower()) for name in masks}
        masks = {name for name, (stem, count) in bare.items() if count and stem in known}
    if masks:
        notes.append(
            f"{len(masks):,} files are masks, such as {min(masks)}, and are left out. If they are "
            "samples, set data.keep_masks=true."
        )
    return masks


def _are_flat(root: Path, names: list[str]) -> bool:
    """Tell whether most of the files have few colours, or are nearly all black and white."""

    def is_flat(name: str) -> bool:
        with opened(root / name) as file:
            size = (min(file.width, 64), min(file.height, 64))
            image = file.resize(size, Image.Resampling.NEAREST)
        pixels = np.atleast_3d(np.asarray(image if image.mode[0] == "I" else image.convert("RGB")))
        colours = np.unique(pixels.reshape(-1, pixels.shape[2]), axis=0)
        is_extreme = (pixels < 16) | (pixels > 239) & (pixels < 256)
        is_two_tone = is_extreme.mean() > 0.9 and pixels.max() > 239
        return bool(len(colours) <= min(16, size[0] * size[1] / 4) or is_two_tone)

    sample = names[:: len(names) // SAMPLE + 1]
    return 2 * sum(map(is_flat, sample)) > len(sample)
