"""What a pipeline is made of."""

from spdl_nodes.ffcv.pipeline.allocation_query import AllocationQuery
from spdl_nodes.ffcv.pipeline.compiler import Compiler
from spdl_nodes.ffcv.pipeline.operation import Operation
from spdl_nodes.ffcv.pipeline.pipeline_spec import PipelineSpec
from spdl_nodes.ffcv.pipeline.state import State

__all__ = ["AllocationQuery", "Compiler", "Operation", "PipelineSpec", "State"]
