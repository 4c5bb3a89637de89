"""A program that follows a release's manual keeps working."""

import json

import pytest

from released import interface, objects
from released.releases import LATEST, each_release


def interface_of(release):
    return json.loads((release / "interface.json").read_text())


@each_release
def test_nothing_documented_has_changed(release):
    # The first release recorded undocumented names too, which are free to change.
    promised = interface_of(LATEST).keys()
    released = {path: entry for path, entry in interface_of(release).items() if path in promised}
    assert len(released) > 300
    assert interface.breaks(released, interface.describe(objects.build())) == []


def test_only_what_the_manual_shows_is_recorded():
    entries = {"jaxmps.batch_norm": [], "<batch>.epsilon": None, "<batch>.scratch_size": None}
    assert [*interface.documented(entries)] == ["jaxmps.batch_norm", "<batch>.epsilon"]


@each_release
def test_options_keep_their_defaults(release):
    """Those that a constructor takes as `**options` show only as attributes."""
    current = objects.attributes(objects.build())
    for name, recorded in json.loads((release / "objects.json").read_text()).items():
        if isinstance(recorded, dict):
            options = {k: v for k, v in recorded.items() if not isinstance(v, list | dict)}
            assert options.items() <= current[name].items()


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
