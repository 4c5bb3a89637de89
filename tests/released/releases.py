from pathlib import Path

import pytest

RELEASES = sorted(path.parent for path in Path(__file__).parents[1].glob("data/*/interface.json"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
