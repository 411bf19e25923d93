# The smallest complete run: a few seconds, and nothing to download.
#   nnlab fit --config configs/digits.yaml
seed_everything: 0
model:
  class_path: lightning_nnlab.models.ImageClassifier
  init_args:
    network: mlp  # or logistic, convnet, reference_resnet
    network_args: {hidden: [128]}
    activation: relu
    lr: 0.003
    schedule: cosine
data:
  class_path: lightning_nnlab.data.DigitsData
  init_args:
    batch_size: 64
trainer:
  max_epochs: 15
