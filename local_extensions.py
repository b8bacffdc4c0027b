"""Jinja filters for the answers.

The slug is checked here rather than in a hook: cookiecutter makes the folder before any hook
runs, and for `../x` or `a/b` that is already too late.
"""

import json
import re

from cookiecutter.exceptions import FailedHookException
from jinja2 import Environment
from jinja2.ext import Extension
from slugify import slugify

MAX_LENGTH = 100


def suggested_slug(name: str) -> str:
    return slugify(name, separator="_", max_length=MAX_LENGTH) or "ml_project"


def checked_slug(slug: str) -> str:
    """It names the folder and the distribution, so it follows the rule for the latter."""
    if (
        not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?", slug)
        or len(slug) > MAX_LENGTH
    ):
        # The one exception that the command line shows as a plain message.
        raise FailedHookException(
            f"project_slug {slug!r} cannot name a project. Use up to {MAX_LENGTH} ASCII letters, "
            f"digits, _ and -, with a letter or digit at each end: {suggested_slug(slug)!r}, say."
        )
    return slug


def markdown(text: str) -> str:
    return re.sub(r"([\\`*_{}\[\]<>#|&~$])", r"\\\1", " ".join(text.split()))


def toml(text: str) -> str:
    """For the inside of a basic string, on one line."""
    return json.dumps(" ".join(text.split()), ensure_ascii=False)[1:-1].replace("\x7f", "")


class Filters(Extension):
    def __init__(self, environment: Environment) -> None:
        super().__init__(environment)
        for function in (suggested_slug, checked_slug, markdown, toml):
            environment.filters[function.__name__] = function
