version: 1
defaults: {weight: 4, activation: 8, kv: 4, vector: 16, group_size: 4}
layers:
  "MatMul*": {weight: 2, activation: 16}
  attention0:
    kv: 8
    heads: {0: {kv: 2}}
