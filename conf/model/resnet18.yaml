defaults:
  - timm
  - _self_

name: resnet18.a1_in1k
