# @package _global_
# Any timm model, with model.name=NAME. Plain model=NAME does the same.
input: ""
model:
  source: timm
