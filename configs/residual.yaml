# A hundred residual blocks with no normalisation.
#   nnlab fit --config configs/residual.yaml
seed_everything: 0
model:
  class_path: lightning_nnlab.models.ImageClassifier
  init_args:
    network: residual
    network_args:
      scheme: skipinit  # or none, sqrt2, batch_norm, regularized_skipinit, rescale
      kind: mlp  # or conv
      depth: 100
      width: 32
      branch_layers: 1
    optimizer: sgd
    lr: 0.03
    weight_decay: 0.0005
    schedule: cosine
data:
  class_path: lightning_nnlab.data.DigitsData
  init_args:
    batch_size: 64
trainer:
  max_epochs: 10
