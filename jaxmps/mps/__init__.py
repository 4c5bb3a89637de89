"""The training objects of Apple's Metal Performance Shaders, as immutable pytrees.

Images are N x H x W x C, and a method that mutates in Objective-C returns the new value.
docs/mps.md is the guide, and docs/porting-from-mps.md maps Apple's names to these.
"""

from .. import _pickling
from ._arithmetic import Add as Add
from ._arithmetic import Divide as Divide
from ._arithmetic import Multiply as Multiply
from ._arithmetic import Subtract as Subtract
from ._batch_norm import BatchNormalization as BatchNormalization
from ._batch_norm import BatchNormalizationState as BatchNormalizationState
from ._data_sources import BatchNormalizationDataSource as BatchNormalizationDataSource
from ._data_sources import FunctionDataSource as FunctionDataSource
from ._data_sources import GroupNormalizationDataSource as GroupNormalizationDataSource
from ._data_sources import InstanceNormalizationDataSource as InstanceNormalizationDataSource
from ._graph.arithmetic import AdditionGradientNode as AdditionGradientNode
from ._graph.arithmetic import AdditionNode as AdditionNode
from ._graph.arithmetic import ArithmeticGradientNode as ArithmeticGradientNode
from ._graph.arithmetic import BinaryArithmeticNode as BinaryArithmeticNode
from ._graph.arithmetic import DivisionGradientNode as DivisionGradientNode
from ._graph.arithmetic import DivisionNode as DivisionNode
from ._graph.arithmetic import MultiplicationGradientNode as MultiplicationGradientNode
from ._graph.arithmetic import MultiplicationNode as MultiplicationNode
from ._graph.arithmetic import SubtractionGradientNode as SubtractionGradientNode
from ._graph.arithmetic import SubtractionNode as SubtractionNode
from ._graph.graph import Graph as Graph
from ._graph.losses import ForwardLossNode as ForwardLossNode
from ._graph.losses import InitialGradientNode as InitialGradientNode
from ._graph.losses import LossNode as LossNode
from ._graph.nodes import FilterNode as FilterNode
from ._graph.nodes import GradientFilterNode as GradientFilterNode
from ._graph.nodes import ImageNode as ImageNode
from ._graph.trainable import BatchNormalizationNode as BatchNormalizationNode
from ._graph.trainable import FunctionNode as FunctionNode
from ._graph.trainable import GroupNormalizationNode as GroupNormalizationNode
from ._graph.trainable import InstanceNormalizationNode as InstanceNormalizationNode
from ._image_norm import GroupNormalization as GroupNormalization
from ._image_norm import GroupNormalizationGradientState as GroupNormalizationGradientState
from ._image_norm import InstanceNormalization as InstanceNormalization
from ._image_norm import InstanceNormalizationGradientState as InstanceNormalizationGradientState
from ._labels import LossDataDescriptor as LossDataDescriptor
from ._labels import LossLabels as LossLabels
from ._labels import LossLabelsBatch as LossLabelsBatch
from ._loss import ForwardLoss as ForwardLoss
from ._loss import Loss as Loss
from ._loss import LossGradient as LossGradient
from ._loss import LossGradientState as LossGradientState
from ._optimizers import adam as adam
from ._optimizers import rmsprop as rmsprop
from ._optimizers import sgd as sgd
from ._protocol import GammaAndBetaState as GammaAndBetaState
from ._protocol import MeanAndVarianceState as MeanAndVarianceState
from ._protocol import NormalizationDataSource as NormalizationDataSource
from ._saving import load as load
from ._saving import save as save

__all__ = [name for name, value in globals().items() if callable(value)]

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

_pickling.register(__name__)
