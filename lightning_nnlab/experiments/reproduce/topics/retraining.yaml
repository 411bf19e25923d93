title: Retrain against tuned training from scratch, on ten rounds of data (about an hour on 2 cores)
# The rates and decays were chosen on validation data, with one seed.
set:
  data.name: cifar10
  data.train_size: 20000
  data.rounds: 10
  data.batch_size: 125
  model.network_args: {stride: 4}
  model.optimizer: sgd
  model.lr: 0.2
  model.schedule: one_cycle
  model.channels_last: true
  trainer.precision: bf16-mixed
studies:
  plain:
    title: CIFAR-10 without augmentation
    vary:
      Start: &plain
        From scratch:
          data.rounds: 1
          model.lr: 0.05
          model.weight_decay: 0.01
          callbacks.ShrinkAndPerturb: &small {shrink: 0.3, perturb: 0, when: fit_start, modules: [Conv2d, Linear]}
        Warm start:
          model.lr: 0.05
          model.weight_decay: 0.01
          callbacks.ShrinkAndPerturb: &warm {shrink: 1, perturb: 0}
          skip: [12, 36]
        Shrink 0.6, perturb 0.01:
          model.weight_decay: 0.002
          callbacks.ShrinkAndPerturb: &paper {shrink: 0.6, perturb: 0.01}
          skip: [12, 36]
        Retrain: {model.weight_decay: 0.002, callbacks.Retrain: {}, skip: [36]}
      Epochs a round: &epochs
        4: {data.epochs_per_round: 4}
        12: {data.epochs_per_round: 12}
        36: {data.epochs_per_round: 36}
    report: &accuracy {"Test accuracy, %": test/accuracy}
  augmented:
    title: CIFAR-10 with flips and shifts
    set: {data.flip: true, data.shift: 2, model.weight_decay: 0.0005, model.schedule: linear}
    vary:
      Start:
        From scratch:
          data.rounds: 1
          model.lr: 0.05
          model.weight_decay: 0.003
          model.schedule: one_cycle
          callbacks.ShrinkAndPerturb: *small
        Warm start: {callbacks.ShrinkAndPerturb: *warm, skip: [12, 36]}
        Shrink 0.6, perturb 0.01: {callbacks.ShrinkAndPerturb: *paper, skip: [12, 36]}
        Retrain: {callbacks.Retrain: {}, skip: [36]}
      Epochs a round: *epochs
    report: *accuracy
  fashion:
    title: Fashion-MNIST, with the settings of CIFAR-10
    set: {data.name: fashion_mnist}
    vary:
      Start: *plain
      Epochs a round:
        4: {data.epochs_per_round: 4, skip: ["Shrink 0.6, perturb 0.01"]}
        12: {data.epochs_per_round: 12, skip: [Warm start, "Shrink 0.6, perturb 0.01", Retrain]}
    report: *accuracy
  no_batch_norm:
    title: CIFAR-10 without BatchNorm, under Adam
    set:
      model.network: convnet
      model.network_args: {hidden: [32, 64, 128], strides: [2, 2, 2], batch_norm: false}
      model.optimizer: adamw
      model.lr: 0.003
      model.weight_decay: 0.01
    vary:
      Start:
        From scratch: {data.rounds: 1, tune: {model.lr: [0.003, 0.01], model.weight_decay: [0.01, 0.5]}}
        Warm start: {callbacks.ShrinkAndPerturb: *warm, skip: [12]}
        Retrain: {callbacks.Retrain: {}, skip: [12]}
        Warm start, as tuned for scratch:
          <<: &tuned {model.lr: 0.01, model.weight_decay: 0.5, skip: [12]}
          callbacks.ShrinkAndPerturb: *warm
        Retrain, as tuned for scratch: {<<: *tuned, callbacks.Retrain: {}}
      Epochs a round:
        4: {data.epochs_per_round: 4}
        12: {data.epochs_per_round: 12}
    report: *accuracy
