"""What a release pickled opens whole, and works."""

import json
import pickle

import numpy as np
from harness import assert_close
from processes import run_python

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
