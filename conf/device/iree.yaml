_target_: runner.devices.iree.Iree
target: null # cpu, vmvx, cuda, hip, vulkan or metal; by default cpu

_types_:
  target: {choices: [cpu, vmvx, cuda, hip, vulkan, metal]}
