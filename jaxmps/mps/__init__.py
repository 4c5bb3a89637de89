"""The training objects of Apple's Metal Performance Shaders, as immutable pytrees.

Images are N x H x W x C, and a method that mutates in Objective-C returns the new value.
docs/mps.md is the guide, and docs/porting-from-mps.md maps Apple's names to these.
"""

from . import _pickling
from ._arithmetic import Add, Divide, Multiply, Subtract
from ._batch_norm import BatchNormalization, BatchNormalizationState
from ._data_sources import (
    BatchNormalizationDataSource,
    FunctionDataSource,
    GroupNormalizationDataSource,
    InstanceNormalizationDataSource,
)
from ._graph.arithmetic import (
    AdditionGradientNode,
    AdditionNode,
    ArithmeticGradientNode,
    BinaryArithmeticNode,
    DivisionGradientNode,
    DivisionNode,
    MultiplicationGradientNode,
    MultiplicationNode,
    SubtractionGradientNode,
    SubtractionNode,
)
from ._graph.graph import Graph
from ._graph.losses import ForwardLossNode, InitialGradientNode, LossNode
from ._graph.nodes import FilterNode, GradientFilterNode, ImageNode
from ._graph.trainable import (
    BatchNormalizationNode,
    FunctionNode,
    GroupNormalizationNode,
    InstanceNormalizationNode,
)
from ._image_norm import (
    GroupNormalization,
    GroupNormalizationGradientState,
    InstanceNormalization,
    InstanceNormalizationGradientState,
)
from ._labels import LossDataDescriptor, LossLabels, LossLabelsBatch
from ._loss import ForwardLoss, Loss, LossGradient, LossGradientState
from ._optimizers import adam, rmsprop, sgd
from ._protocol import GammaAndBetaState, MeanAndVarianceState, NormalizationDataSource
from ._saving import load, save

__all__ = [
    "Add",
    "AdditionGradientNode",
    "AdditionNode",
    "ArithmeticGradientNode",
    "BatchNormalization",
    "BatchNormalizationDataSource",
    "BatchNormalizationNode",
    "BatchNormalizationState",
    "BinaryArithmeticNode",
    "Divide",
    "DivisionGradientNode",
    "DivisionNode",
    "FilterNode",
    "ForwardLoss",
    "ForwardLossNode",
    "FunctionDataSource",
    "FunctionNode",
    "GammaAndBetaState",
    "GradientFilterNode",
    "Graph",
    "GroupNormalization",
    "GroupNormalizationDataSource",
    "GroupNormalizationGradientState",
    "GroupNormalizationNode",
    "ImageNode",
    "InitialGradientNode",
    "InstanceNormalization",
    "InstanceNormalizationDataSource",
    "InstanceNormalizationGradientState",
    "InstanceNormalizationNode",
    "Loss",
    "LossDataDescriptor",
    "LossGradient",
    "LossGradientState",
    "LossLabels",
    "LossLabelsBatch",
    "LossNode",
    "MeanAndVarianceState",
    "MultiplicationGradientNode",
    "MultiplicationNode",
    "Multiply",
    "NormalizationDataSource",
    "Subtract",
    "SubtractionGradientNode",
    "SubtractionNode",
    "adam",
    "load",
    "rmsprop",
    "save",
    "sgd",
]

# Users meet these types in signatures and results, but do not construct them.
from ._arithmetic import Arithmetic as Arithmetic
from ._arithmetic import ArithmeticOptions as ArithmeticOptions
from ._data_sources import DataSourceOptions as DataSourceOptions
from ._data_sources import FunctionState as FunctionState
from ._data_sources import NormDataSource as NormDataSource
from ._data_sources import TrainableDataSource as TrainableDataSource
from ._graph.losses import LossGradientNode as LossGradientNode
from ._graph.nodes import LabelsNode as LabelsNode
from ._graph.nodes import Node as Node
from ._graph.nodes import ResourceNode as ResourceNode
from ._graph.nodes import StateNode as StateNode
from ._graph.trainable import BatchNormalizationGradientNode as BatchNormalizationGradientNode
from ._graph.trainable import FunctionGradientNode as FunctionGradientNode
from ._graph.trainable import FunctionKernel as FunctionKernel
from ._graph.trainable import GroupNormalizationGradientNode as GroupNormalizationGradientNode
from ._graph.trainable import InstanceNormalizationGradientNode as InstanceNormalizationGradientNode
from ._graph.training import NodeHandler as NodeHandler
from ._graph.training import TrainingGraph as TrainingGraph
from ._image_norm import ImageNormKernel as ImageNormKernel
from ._immutable import ArrayTree as ArrayTree
from ._immutable import ImmutablePytree as ImmutablePytree
from ._loss import LossKernel as LossKernel
from ._loss import LossOptions as LossOptions
from ._norm_kernel import NormKernel as NormKernel
from ._norm_kernel import NormState as NormState
from ._optimizers import AdamState as AdamState
from ._optimizers import LearningRate as LearningRate
from ._optimizers import Preparation as Preparation
from ._protocol import Optimizer as Optimizer
from ._saving import MissingOptimizer as MissingOptimizer

_pickling.register(value for name, value in globals().items() if not name.startswith("_"))
