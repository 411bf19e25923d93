# CIFAR-10 in two instalments. FOLDER holds train/CLASS/*.jpg and test/CLASS/*.jpg; any image folder will do.
#   nnlab compare --config configs/cifar10_rounds.yaml --data.root FOLDER
# `nnlab fit` with the same options trains the shrink-and-perturb model alone.
model:
  class_path: lightning_nnlab.models.ImageClassifier
  init_args:
    network: reference_resnet
    optimizer: adam
    lr: 0.002
    schedule: one_cycle
    channels_last: true
data:
  class_path: lightning_nnlab.data.ImageFolderData
  init_args:
    root: datasets/cifar10
    image_size: 32
    rounds: [4000, 8000]
    epochs_per_round: 10
    val_fraction: 0.04
    batch_size: 128
trainer:
  precision: bf16-mixed
  callbacks:
    - class_path: lightning_nnlab.ShrinkAndPerturb
      init_args: {shrink: 0.3, perturb: 0.01}
