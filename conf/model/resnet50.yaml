defaults:
  - timm
  - _self_

name: resnet50.a1_in1k
