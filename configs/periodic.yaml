# Snake learns sin(x) on 5 ≤ |x| ≤ 15, and is validated outside that range.
#   nnlab fit --config configs/periodic.yaml
seed_everything: 0
model:
  class_path: lightning_nnlab.models.regressor.Regressor
  init_args:
    depth: 1
    activation: snake
    activation_options: {a: 20}  # Set this to null for another activation.
    lr: 0.1
data:
  class_path: lightning_nnlab.data.regression.PeriodicData
trainer:
  max_epochs: 2000  # One step each.
  check_val_every_n_epoch: 100
