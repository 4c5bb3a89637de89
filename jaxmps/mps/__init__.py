"""The training objects of Apple's Metal Performance Shaders, as immutable pytrees.

Images are N x H x W x C, and a method that mutates in Objective-C returns the new value.
docs/mps.md is the guide, and docs/porting-from-mps.md maps Apple's names to these.
"""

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
from ._labels import LossLabels, LossLabelsBatch
from ._loss import ForwardLoss, Loss, LossGradient, LossGradientState
from ._loss_data import LossDataDescriptor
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

# For annotations only: users do not construct these.
from ._arithmetic import ArithmeticOptions as ArithmeticOptions
from ._graph.nodes import LabelsNode as LabelsNode
from ._graph.nodes import StateNode as StateNode
from ._graph.trainable import FunctionState as FunctionState
from ._graph.training import NodeHandler as NodeHandler
from ._graph.training import TrainingGraph as TrainingGraph
from ._loss import LossOptions as LossOptions
from ._optimizers import Preparation as Preparation
