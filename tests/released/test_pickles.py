"""What a release pickled opens whole, and works."""

import json
import pickle

import numpy as np
from harness import assert_close

from released import objects
from released.releases import each_release


def unpickled(release):
    return pickle.loads((release / "objects.pickle").read_bytes())


def assert_holds(actual, recorded, path=""):
    """A later release may add attributes."""
    if isinstance(recorded, dict):
        for name, value in recorded.items():
            assert_holds(actual[name], value, f"{path}.{name}")
    else:
        assert actual == recorded, path


@each_release
def test_attributes(release):
    recorded = json.loads((release / "objects.json").read_text())
    assert_holds(objects.attributes(unpickled(release)), recorded)


@each_release
def test_results(release):
    actual = objects.use(unpickled(release))
    with np.load(release / "objects.npz") as recorded:
        assert len(recorded) > 20
        for name, expected in recorded.items():
            assert_close(actual[name], expected, name)
