# CIFAR-10 in two rounds on every GPU, with bf16 and each residual block sharded by FSDP.
#   nnlab fit --config configs/cifar10_fsdp.yaml
# It has not been run on GPUs: the tests check that it parses, and train it on the CPU without its strategy.
seed_everything: 0
model:
  class_path: lightning_nnlab.models.ImageClassifier
  init_args:
    network: reference_resnet
    optimizer: sgd
    lr: 0.2
    weight_decay: 0.0005
    schedule: one_cycle
data:
  class_path: lightning_nnlab.data.TorchvisionData
  init_args:
    name: cifar10
    rounds: 2
    epochs_per_round: 30
    batch_size: 128  # on each GPU
    flip: true
    shift: 4
trainer:
  accelerator: gpu
  devices: -1
  precision: bf16-mixed
  strategy:
    class_path: pytorch_lightning.strategies.FSDPStrategy
    init_args:
      auto_wrap_policy: [lightning_nnlab.models.networks.BasicBlock]
  callbacks:
    - class_path: lightning_nnlab.ShrinkAndPerturb
    - class_path: lightning_nnlab.AlignmentMonitor
    - class_path: lightning_nnlab.BatchNormMonitor
