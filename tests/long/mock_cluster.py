"""A Cerebras cluster that gets as far as telling its version, which is too new. It runs in the SDK's environment."""

import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
from cerebras.appliance.pb.workflow.appliance.cluster_mgmt import cluster_pb2, cluster_pb2_grpc


class TooNew(cluster_pb2_grpc.ClusterManagementServicer):
    def GetServerConfig(self, request, context):
        versions = {"cluster_server_semantic_version": "2.0.0", "job_operator_semantic_version": "1.0.0"}
        return cluster_pb2.GetServerConfigResponse(**versions)

    def IsMessageBrokerAvailable(self, request, context):
        return cluster_pb2.MessageBrokerAvailabilityCheckResponse()

    def GetServerVersions(self, request, context):
        return cluster_pb2.GetServerVersionsResponse()


server = grpc.server(ThreadPoolExecutor(2))
cluster_pb2_grpc.add_ClusterManagementServicer_to_server(TooNew(), server)
port = server.add_insecure_port("127.0.0.1:0")
server.start()
print(port, flush=True)
sys.stdin.read()  # until the test lets go
