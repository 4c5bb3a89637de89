"""What a release pickled opens whole, and works."""

import json
import pickle

import numpy as np
import oracle
import pytest
from harness import assert_close, wide
from processes import run_python

from released import interface, layers, objects
from released.releases import RELEASES, each_release

# The first release recorded neither names nor layers.
each_later_release = pytest.mark.parametrize("release", RELEASES[1:], ids=lambda path: path.name)


def unpickled(release, name="objects"):
    return pickle.loads((release / f"{name}.pickle").read_bytes())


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


@each_release
def test_a_graph_can_be_extended_in_a_new_process(release):
    code = """
        import pathlib, pickle, sys
        import numpy as np
        from jaxmps import mps
        from released.objects import X

        added = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())["addition_node"]
        (once,), (twice,) = (
            mps.Graph([node])(X) for node in (added, mps.AdditionNode(added, added))
        )
        print(np.array_equal(twice, 2 * once))
    """
    assert run_python(code, release / "objects.pickle") == "True\n"


@each_later_release
def test_functions_and_classes(release):
    recorded, current = unpickled(release, "names"), interface.public_objects()
    assert len(recorded) > 50
    assert [path for path, value in recorded.items() if value is not current[path]] == []


@each_later_release
def test_layers(release):
    x = objects.X
    expected = oracle.RowNorm(wide(x), objects.GAMMA, objects.BETA, centred=True, epsilon=0.5).y
    results = layers.use(unpickled(release, "layers"), x)
    assert len(results) == 3
    for name, y in results.items():
        assert_close(y, np.maximum(expected, 0), name)
