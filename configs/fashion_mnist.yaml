# Fashion-MNIST with a fifth of its labels wrong, a stepped learning rate and both monitors.
#   nnlab fit --config configs/fashion_mnist.yaml
seed_everything: 0
model:
  class_path: lightning_nnlab.models.ImageClassifier
  init_args:
    network: reference_resnet
    optimizer: sgd
    lr: 0.05
    weight_decay: 0.0005
data:
  class_path: lightning_nnlab.data.TorchvisionData
  init_args:
    name: fashion_mnist  # or mnist, cifar10, cifar100, svhn
    root: datasets
    shift: 1
trainer:
  max_epochs: 9
  callbacks:
    - class_path: lightning_nnlab.LabelNoise
      init_args: {rate: 0.2}
    - class_path: lightning_nnlab.StepDecay
      init_args: {every_n_epochs: 4, gamma: 0.1}
    - class_path: lightning_nnlab.AlignmentMonitor
    - class_path: lightning_nnlab.BatchNormMonitor
    - class_path: pytorch_lightning.callbacks.LearningRateMonitor
