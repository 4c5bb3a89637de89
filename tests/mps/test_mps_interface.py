"""What users see of every class in jaxmps.mps: its module, its errors and its repr."""

import inspect
import pickle
import re
import typing
from pathlib import Path

import jax
import numpy as np
import pytest
from processes import run_python
from released import objects

from jaxmps import mps

EXPORTED = {
    name: value
    for name, value in vars(mps).items()
    if not name.startswith("_") and (inspect.isclass(value) or inspect.isfunction(value))
}
CLASSES = [
    value
    for value in EXPORTED.values()
    if inspect.isclass(value) and issubclass(value, mps.ImmutablePytree | mps.Node)
]

# Each private module of the commits 99a3453 and 7aa4bbe, with the names that a pickle can hold.
RELEASED_PATHS = """
_arithmetic: Add Arithmetic ArithmeticOptions Divide Multiply Subtract
_batch_norm: BatchNormalization BatchNormalizationState
_data_sources: BatchNormalizationDataSource DataSourceOptions FunctionDataSource
    GroupNormalizationDataSource InstanceNormalizationDataSource ReadyDataSource _NormDataSource
_graph.arithmetic: AdditionGradientNode AdditionNode ArithmeticGradientNode BinaryArithmeticNode
    DivisionGradientNode DivisionNode MultiplicationGradientNode MultiplicationNode
    SubtractionGradientNode SubtractionNode
_graph.graph: Graph
_graph.losses: ForwardLossNode InitialGradientNode LossGradientNode LossNode
_graph.nodes: FilterNode GradientFilterNode ImageNode LabelsNode Node ResourceNode StateNode
_graph.trainable: BatchNormalizationGradientNode BatchNormalizationNode FunctionGradientNode
    FunctionKernel FunctionNode FunctionState GroupNormalizationGradientNode GroupNormalizationNode
    InstanceNormalizationGradientNode InstanceNormalizationNode TrainableNode _ImageNormNode
    _NormNode
_graph.training: TrainingGraph
_image_norm: GroupNormalization GroupNormalizationGradientState InstanceNormalization
    InstanceNormalizationGradientState _ImageNorm _ImageStates
_immutable: Immutable Value
_labels: LossLabels LossLabelsBatch _Labels
_loss: ForwardLoss Loss LossGradient LossGradientState LossOptions _LossKernel
_loss_data: LossDataDescriptor
_norm_kernel: NormKernel NormState
_optimizers: AdamState Preparation adam rmsprop sgd
_protocol: GammaAndBetaState MeanAndVarianceState NormalizationDataSource Optimizer
_saving: _OptimizerNotGiven load save
"""


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    source = mps.FunctionDataSource({"w": [np.full(3, 0.5)]}, optimizer=mps.adam())
    path = tmp_path_factory.mktemp("saved") / "file"
    mps.save(path, mps.InstanceNormalizationDataSource([1], [0], optimizer=mps.adam()))
    more = dict(loaded=mps.load(path), function_state=mps.FunctionState(source.parameters))
    return objects.build() | more, source


def public_methods(cls):
    methods = inspect.getmembers(cls, inspect.isfunction)
    return [method for name, method in methods if name == "__call__" or name[0] != "_"]


def test_new_pickles_name_no_private_module(samples):
    assert {value.__module__ for value in EXPORTED.values()} == {"jaxmps.mps"}
    methods = [method for cls in CLASSES for method in public_methods(cls)]
    content = pickle.dumps([EXPORTED, methods, samples[0]])
    assert b"jaxmps.mps" in content and b"jaxmps.mps._" not in content
    assert pickle.loads(content)[:2] == [EXPORTED, methods]


def test_the_api_reference_lists_every_name():
    page = (Path(__file__).parents[2] / "docs/api/mps.md").read_text()
    listed = re.findall(r"^::: jaxmps\.mps\.(\w+)$", page, re.M)
    assert sorted(listed) == sorted(name for name in vars(mps) if not name.startswith("_"))


def test_the_paths_in_released_pickles_resolve():
    for word in RELEASED_PATHS.split():
        if word.endswith(":"):
            module = word[:-1]
        else:
            found = pickle.loads(f"cjaxmps.mps.{module}\n{word}\n.".encode())
            assert found is EXPORTED.get(word, found)
    # This module no longer exists, and nothing has imported jaxmps yet.
    code = r"import pickle; print(pickle.loads(b'cjaxmps.mps._loss_data\nLossDataDescriptor\n.'))"
    assert run_python(code) == "<class 'jaxmps.mps.LossDataDescriptor'>\n"


def test_annotations_resolve_in_the_public_module():
    for cls in filter(inspect.isclass, EXPORTED.values()):
        typing.get_type_hints(cls)
    assert typing.get_type_hints(mps.LossGradientState)["forward_loss"] is mps.ForwardLoss


@pytest.mark.parametrize("cls", CLASSES, ids=lambda cls: cls.__name__)
def test_a_wrong_argument_names_a_public_class(cls):
    required = [p for p in inspect.signature(cls).parameters.values() if p.default is p.empty]
    for arguments, keywords in ([None] * len(required), dict(unknown=1)), ([None] * 20, {}):
        with pytest.raises(TypeError, match=rf"^jaxmps\.mps\.{cls.__name__}: "):
            cls(*arguments, **keywords)
    # Python's own error for a method starts with its qualified name.
    assert {method.__qualname__.split(".")[0] for method in public_methods(cls)} <= EXPORTED.keys()


def test_an_unknown_keyword_lists_the_known_ones():
    message = "InstanceNormalizationNode: .*'activation'. It takes source, data_source, training_"
    with pytest.raises(TypeError, match=message):
        mps.InstanceNormalizationNode(mps.ImageNode(), None, activation="relu")


def test_a_subclass_may_have_its_own_arguments():
    class Scaled(mps.InstanceNormalizationDataSource):
        def __init__(*args, **options):
            gamma = [options.pop("scale")]
            mps.InstanceNormalizationDataSource.__init__(*args, gamma, None, **options)

    assert Scaled(scale=2, epsilon=0.5).gamma.tolist() == [2]


def test_a_repr_shows_no_weights_and_no_addresses(samples):
    built, source = samples
    for value in [*built.values(), source]:
        if isinstance(value, mps.ImmutablePytree | mps.Node | mps.TrainingGraph):
            assert len(repr(value)) < 600 and not re.search(r"rray\(| at 0x", repr(value))
    assert "gamma=float32[8]" in repr(built["batch"])
    assert "'größe': <BatchNormalization>" in repr(built["graph"])
    assert "gamma=None" in repr(jax.tree.map(lambda _: None, built["batch"]))
