"""A program written against a release keeps working."""

import json

import pytest

from released import interface, objects
from released.releases import RELEASES, each_release


@each_release
def test_nothing_released_has_changed(release):
    released = json.loads((release / "interface.json").read_text())
    assert interface.breaks(released, interface.describe(objects.build())) == []


@each_release
def test_options_keep_their_defaults(release):
    """Those that a constructor takes as `**options` show only as attributes."""
    current = objects.attributes(objects.build())
    for name, recorded in json.loads((release / "objects.json").read_text()).items():
        if isinstance(recorded, dict):
            options = {k: v for k, v in recorded.items() if not isinstance(v, list | dict)}
            assert options.items() <= current[name].items()


def test_the_first_release_is_recorded():
    assert "99a3453" in [release.name for release in RELEASES]


def _released(x, gamma=None, *, epsilon=1e-5): ...


@pytest.mark.parametrize(
    ("changed", "complaint"),
    [
        (lambda x, gamma=None, beta=None, *, epsilon=1e-5, mask=None: 0, None),
        (lambda x=0, gamma=None, epsilon=1e-5: 0, None),
        (lambda x, scale=None, *, epsilon=1e-5: 0, "gamma is gone"),
        (lambda x, *, gamma=None, epsilon=1e-5: 0, "positional parameters were"),
        (lambda x, beta=None, gamma=None, *, epsilon=1e-5: 0, "positional parameters were"),
        (lambda x, gamma=None, *, epsilon=1e-6: 0, "default of epsilon was 1e-05"),
        (lambda x, gamma=None, *, epsilon=1e-5, axis: 0, "axis is newly required"),
        (lambda x, gamma=None, **options: 0, "epsilon is gone"),
    ],
)
def test_a_seeded_change(changed, complaint):
    found = interface.breaks(*({"f": interface.parameters(f)} for f in (_released, changed)))
    assert complaint in "\n".join(found) if complaint else found == []


def test_a_missing_name_is_found():
    assert interface.breaks({"f": [], "C.a": None}, {"f": None}) == ["f is gone", "C.a is gone"]
