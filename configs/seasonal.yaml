# Snake on the Mauna Loa CO2 record: it trains on 1986 to 1995 and is validated on the next three years.
#   nnlab fit --config configs/seasonal.yaml
seed_everything: 0
model:
  class_path: lightning_nnlab.models.regressor.Regressor
  init_args:
    depth: 1
    activation: snake
    activation_options: {a: 20}  # Set this to null for another activation.
    lr: 0.03
data:
  class_path: lightning_nnlab.data.regression.MaunaLoaData
trainer:
  max_epochs: 2000  # One step each.
  check_val_every_n_epoch: 100
