# What `nnlab demo` runs. It is an ordinary config: copy it, and pass it to `nnlab compare` or `nnlab fit`.
model:
  class_path: lightning_nnlab.models.ImageClassifier
  init_args:
    network: convnet
    lr: 0.01
data:
  class_path: lightning_nnlab.data.DigitsData
  init_args:
    rounds: [400, 800, 1200]
    epochs_per_round: 10
    batch_size: 100
trainer:
  accelerator: cpu
  callbacks:
    - class_path: lightning_nnlab.ShrinkAndPerturb
      init_args: {shrink: 0.3, perturb: 0.01}
    - class_path: lightning_nnlab.LabelNoise
      init_args: {rate: 0.2}
    - class_path: lightning_nnlab.StepDecay
      init_args: {every_n_epochs: 8, gamma: 0.1}
    - class_path: lightning_nnlab.AlignmentMonitor
      init_args: {every_n_train_steps: 20}
    - class_path: lightning_nnlab.BatchNormMonitor
      init_args: {every_n_train_steps: 20}
    - class_path: lightning_nnlab.MemorizationMonitor
