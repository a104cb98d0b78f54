defaults:
  - cerebras_cpu
  - _self_

_target_: runner.devices.cerebras.Cluster
mgmt_address: null # host:port; by default that of the SDK's own config
mgmt_namespace: null
validate_only: false # lower the step with the vendor's tools, which needs no cluster, and run nothing

_types_:
  mgmt_address: str
  mgmt_namespace: str
  validate_only: {type: bool, nullable: false}
