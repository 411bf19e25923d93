title: Networks learn patterns first and memorise noise later (Arpit et al. 2017)
studies:
  noise:
    title: Training on partly random labels
    set:
      data.name: cifar10
      data.train_size: 3000
      data.epochs_per_round: 24
      data.val_every: 3
      data.batch_size: 100
      model.network_args: {stride: 4}
      model.channels_last: true
      trainer.check_val_every_n_epoch: 2
      trainer.precision: bf16-mixed
      callbacks.MemorizationMonitor: {critical_sample_radius: 0.002}
    vary:
      Labels redrawn:
        0%: {}
        20%: {callbacks.LabelNoise: {rate: 0.2, kind: uniform}}
        50%: {callbacks.LabelNoise: {rate: 0.5, kind: uniform}}
        80%: {callbacks.LabelNoise: {rate: 0.8, kind: uniform}}
    report:
      Training accuracy, %: train/accuracy
      Best validation accuracy, %: max val/accuracy
      Last validation accuracy, %: val/accuracy
      Critical sample ratio: memorization/critical_sample_ratio
    panels:
      - {title: Accuracy on the given labels, x: epoch, y: train/accuracy, axes: {ylabel: "Training accuracy, %"}}
      - {title: Accuracy on held-out images, x: epoch, y: val/accuracy, axes: {ylabel: "Validation accuracy, %"}}
      - title: Images with a differently classified neighbour
        x: step
        y: memorization/critical_sample_ratio
        axes: {ylabel: Critical sample ratio}
  sensitivity:
    title: How unevenly the samples shape training
    set:
      data.name: fashion_mnist
      data.train_size: 1000
      model.network: mlp
      model.network_args: {hidden: [16, 16]}
      model.lr: 0.1
      trainer.max_epochs: 4  # the probe takes 100 full-batch steps for each
    vary:
      Data:
        Real: {callbacks.LossSensitivity: {}}
        Random inputs: {callbacks.LossSensitivity: {random: inputs}}
        Random labels: {callbacks.LossSensitivity: {random: labels}}
    report: {Gini coefficient of loss sensitivity: sensitivity/gini}
