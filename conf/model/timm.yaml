_target_: runner.models.timm_zoo.Timm
name: ???
pretrained: true
num_classes: null

_types_:
  args: dict
