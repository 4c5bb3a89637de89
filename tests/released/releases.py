from pathlib import Path

import pytest

# From the oldest on.
RELEASES = [Path(__file__).parents[1] / "data" / commit for commit in ("99a3453", "7aa4bbe")]
LATEST = RELEASES[-1]
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
