"""pyproject.toml has the version, and pip upgrades only to a higher one."""

import re
import tomllib
from pathlib import Path

from packaging.version import Version

ROOT = Path(__file__).parents[1]


def test_the_version_is_above_every_earlier_one_and_heads_the_changelog():
    version = Version(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"])
    newest, *earlier = map(Version, re.findall(r"^## (.+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE))
    assert version == newest > max([Version("0.1.0"), *earlier])
