"""The protobuf modules of the served protocols."""

import sys

from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2
from smg_grpc_proto.generated import common_pb2, mlx_engine_pb2

from servicer.entrypoints.grpc.generated import fleet_pb2

__all__ = ["common_pb2", "fleet_pb2", "health_pb2", "mlx_engine_pb2", "reflection_pb2"]

# Ray pickles messages. SMG's message classes claim these module names, under which they cannot
# otherwise be imported.
sys.modules.setdefault("mlx_engine_pb2", mlx_engine_pb2)
sys.modules.setdefault("common_pb2", common_pb2)
