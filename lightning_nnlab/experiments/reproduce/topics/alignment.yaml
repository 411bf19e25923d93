title: Training aligns the weights with the inputs, even on random labels (Maennel et al. 2020)
set:
  data.name: cifar10
  data.val_every: 3
  data.batch_size: 100
  model.network: convnet
  model.network_args: {hidden: [64, 64, 128], strides: [2, 2, 2], batch_norm: false}
  model.optimizer: sgd
  model.channels_last: true
  trainer.precision: bf16-mixed
studies:
  labels:
    title: Alignment of the first layer
    save_weights: true
    set:
      data.train_size: 5000
      data.epochs_per_round: 30
      model.lr: 0.02
      callbacks.AlignmentMonitor: {}
      callbacks.TransferFunction: {}
    vary:
      Labels:
        Real: {}
        Random: {callbacks.LabelNoise: {rate: 1, kind: uniform}}
    report:
      Training accuracy, %: train/accuracy
      Misalignment ratio at the start: at 1 alignment/misalignment_ratio
      At the end: alignment/misalignment_ratio
      f at the largest σ: at 1 transfer/f
      Largest f: max transfer/f
      f at the smallest σ: transfer/f
    panels:
      - {x: step, y: alignment/misalignment_ratio, axes: {ylabel: Misalignment ratio}}
      - title: The spread of the weights along each data direction
        x: transfer/sigma
        y: transfer/f
        axes: {xscale: log, xlabel: σ, ylabel: f(σ)}
  initialisation:
    title: The first 300 steps from each start
    set:
      seed_offset: 100  # other initial weights and images than those of the pretraining
      data.train_size: 10000
      data.epochs_per_round: 3
      tune: {model.lr: [0.025, 0.05, 0.1]}
    vary:
      Start:
        He: {}
        Pretrained on random labels: {callbacks.Pretrained.path: "weights:labels/Random"}
        Its covariance, 1 layer:
          callbacks.AlignedInit.like: weights:labels/Random
          callbacks.AlignedInit.modules: network.conv1
        Its covariance, 3 layers:
          callbacks.AlignedInit.like: weights:labels/Random
          callbacks.AlignedInit.modules: network.conv*
        From the data, 1 layer: {callbacks.AlignedInit.modules: network.conv1}
        From the data, 3 layers: {callbacks.AlignedInit.modules: network.conv*}
    report: {"Test accuracy, %": test/accuracy, "Training accuracy in the last epoch, %": train/accuracy}
