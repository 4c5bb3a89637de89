"""What importing jaxmps gives, from an installation or a checkout, with or without frameworks."""

import importlib
import pickle
import shutil
import subprocess
import sys
import typing
from pathlib import Path

import pytest
from processes import run_python

import jaxmps

ROOT = Path(__file__).parent.parent

EXTRAS = {"flax", "equinox", "optax", "torch", "sklearn", "matplotlib", "huggingface_hub"}


def test_importing_jaxmps_imports_no_extra(tmp_path):
    command = [sys.executable, "-c", "import sys, jaxmps; print(*sys.modules)"]
    modules = set(subprocess.check_output(command, cwd=tmp_path, text=True).split())
    assert "jaxmps._native" in modules and not modules & EXTRAS


@pytest.mark.parametrize(
    "module, extra", [("linen", "flax"), ("nnx", "flax"), ("equinox", "equinox")]
)
def test_a_missing_framework_is_named(monkeypatch, module, extra):
    monkeypatch.setitem(sys.modules, extra, None)
    monkeypatch.delitem(sys.modules, f"jaxmps.{module}", raising=False)
    with pytest.raises(ModuleNotFoundError, match=f"jaxmps.{module} needs .*pip install {extra}"):
        importlib.import_module(f"jaxmps.{module}")


def test_submodules_load_on_first_use():
    code = """
        import sys, jaxmps

        for name in "mps", "linen", "nnx", "equinox":
            assert f"jaxmps.{name}" not in sys.modules
            assert getattr(jaxmps, name) is sys.modules[f"jaxmps.{name}"]
        print(hasattr(jaxmps, "torch"))
    """
    assert run_python(code) == "False\n"


def test_the_types_that_users_meet_can_be_named():
    assert isinstance(jaxmps.metal_kernel("f", [], ["y"], ""), jaxmps.MetalKernel)
    assert typing.get_type_hints(jaxmps.batch_norm)["activation"] == jaxmps.Activation
    mps = jaxmps.mps
    loss = mps.LossNode(mps.ImageNode(), "huber", "mean")
    assert isinstance(loss.training_graph(), mps.TrainingGraph)
    assert isinstance(loss.result_state, mps.StateNode)
    for name in [
        "ArithmeticOptions",
        "FunctionState",
        "LabelsNode",
        "LossOptions",
        "NodeHandler",
        "Preparation",
    ]:
        assert getattr(mps, name)


def test_the_first_releases_pickles_of_functions_open():
    """A pickle names a function by its module."""
    homes = {
        "_arithmetic": ["add", "subtract", "multiply", "divide"],
        "_custom.api": ["metal_kernel", "MetalKernel"],
        "_loss.api": ["loss"],
        "_norm.api": ["batch_norm", "batch_norm_inference", "group_norm", "instance_norm"],
        "_norm.statistics": ["Moments"],
        "_runtime.backends": ["backends"],
    }
    for home, names in homes.items():
        for name in names:
            assert pickle.loads(f"cjaxmps.{home}\n{name}\n.".encode()) is getattr(jaxmps, name)
    code = r"import pickle; print(pickle.loads(b'cjaxmps._loss.api\nloss\n.').__name__)"
    assert run_python(code) == "loss\n"


@pytest.mark.skipif(not (ROOT / "jaxmps").is_dir(), reason="needs a checkout")
@pytest.mark.slow
def test_a_checkout_says_when_the_installed_kernels_are_not_its_own(tmp_path):
    for folder in "jaxmps", "native":
        shutil.copytree(ROOT / folder, tmp_path / folder)

    def import_there():
        # An editable install has a finder that would take the import.
        code = (
            "import sys; sys.meta_path[:] = [f for f in sys.meta_path if 'Redir' not in repr(f)]\n"
            "import jaxmps; print(jaxmps.__file__)"
        )
        command = [sys.executable, "-c", code]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert import_there().stdout.startswith(str(tmp_path))
    with (tmp_path / "native/kernels/lib/walk.h").open("a") as header:
        header.write("struct Added {};\n")
    assert "does not match the kernels installed in" in import_there().stderr
