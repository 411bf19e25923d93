# A rational network fits a two-soliton solution of the KdV equation.
#   nnlab fit --config configs/smooth.yaml
seed_everything: 0
model:
  class_path: lightning_nnlab.models.regressor.Regressor
  init_args:
    in_features: 2
    width: 50
    depth: 4
    activation: rational  # or sine (a SIREN), selu (self-normalising), swish, tanh, relu, ...
    lr: 0.03
data:
  class_path: lightning_nnlab.data.regression.SolitonData
trainer:
  max_epochs: 250
  check_val_every_n_epoch: 25
