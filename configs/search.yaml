# Six short runs on the digits. Repeat the command to resume an interrupted search.
#   nnlab search --config configs/digits.yaml --config configs/search.yaml
search:
  name: digits_search
  sampler: grid
  monitor: val/accuracy
  space:
    model.activation: [relu, snake, rational]
    model.lr: [0.003, 0.03]
trainer:
  max_epochs: 5
