title: Rate steps, random search and a learned optimiser
studies:
  steps:
    title: The training loss when the rate drops at epochs 6 and 12
    set:
      data.name: cifar10
      data.train_size: 4000
      data.epochs_per_round: 16
      data.flip: true
      data.shift: 2
      data.val_every: 3
      model.network_args: {stride: 4}
      model.optimizer: sgd
      model.lr: 0.1
      model.weight_decay: 0.005
      model.channels_last: true
      trainer.precision: bf16-mixed
    vary:
      Rate:
        Constant: {}
        Steps of × 0.2: {callbacks.StepDecay: {every_n_epochs: 6, gamma: 0.2}}
    report:
      Loss in epoch 6: at 6 train/loss
      Epoch 7: at 7 train/loss
      Epoch 12: at 12 train/loss
      Epoch 13: at 13 train/loss
      Test accuracy, %: test/accuracy
    panels: [{x: epoch, y: train/loss, axes: {ylabel: Training loss}}]
  search:
    title: The best of 16 trials over four hyperparameters (Bergstra and Bengio 2012)
    seeds: 6
    tune_each_seed: true
    set:
      data.name: fashion_mnist
      data.train_size: 2000
      data.epochs_per_round: 3
      data.val_every: 3
      model.network: mlp
      model.network_args: {hidden: [64]}
      model.optimizer: sgd
      model.schedule: cosine
    vary:
      Search:
        Grid:  # the middles of each range's two halves, on a log scale
          tune:
            model.lr: [0.00562, 0.178]
            model.weight_decay: [0.00001, 0.001]
            model.momentum: [0.587, 0.809]
            model.confidence_penalty: [0.00316, 0.0316]
        Random:
          tune:
            trials: 16
            model.lr: [0.001, 1]
            model.weight_decay: [0.000001, 0.01]
            model.momentum: [0.5, 0.95]
            model.confidence_penalty: [0.001, 0.1]
    report: {"Test accuracy, %": test/accuracy}
  meta_training:
    title: Training the LSTM optimiser on sigmoid networks
    save_weights: true
    set: {model.class: MetaLearner, data.class: EpisodeData, data.steps: 100, data.eval_episodes: 1, trainer.max_epochs: 2}
    vary: {Optimiser: {LSTM: {}}}
    report: {Mean loss of an episode: test/loss}
    panels: []
  learned:
    title: 100 steps with each optimiser (Andrychowicz et al. 2016)
    median: true
    tune_by: episode/val_mean_loss
    set: {model.class: MetaLearner, data.class: EpisodeData, data.steps: 100, data.eval_episodes: 2, trainer.max_epochs: 0}
    vary:
      Learner:
        Sigmoid: {}
        ReLU: {model.activation: relu}
      Optimiser:
        Adam: {callbacks.Episodes.optimizer: adam, tune: {callbacks.Episodes.lr: [0.02, 0.05, 0.1, 0.2]}}
        SGD: {callbacks.Episodes.optimizer: sgd, tune: {callbacks.Episodes.lr: [0.5, 1, 2, 4]}}
        Learned: {callbacks.Episodes.optimizer: "weights:meta_training/LSTM"}
    report: {Mean loss: episode/test_mean_loss}
    panels:
      - {title: "A sigmoid network, as in meta-training", only: Sigmoid, x: step, y: episode/test_loss, axes: &log {yscale: log, ylabel: Loss}}
      - {title: A ReLU network, only: ReLU, x: step, y: episode/test_loss, axes: *log}
