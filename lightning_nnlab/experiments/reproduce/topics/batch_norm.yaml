title: What BatchNorm allows, and which statistics to test with (Ioffe and Szegedy 2015)
set: {model.optimizer: sgd, data.val_every: 3}
studies:
  rates:
    title: A convolutional network at each learning rate
    set:
      data.name: cifar10
      data.train_size: 5000
      data.epochs_per_round: 3
      model.network: convnet
      model.network_args: {hidden: [32, 32, 64, 64, 64], strides: [2, 2, 2, 1, 1]}
      model.schedule: cosine
      model.channels_last: true
      trainer.precision: bf16-mixed
    vary:
      Network:
        Plain: {model.network_args.batch_norm: false}
        BatchNorm: {}
      Learning rate: &rates
        0.003: {model.lr: 0.003}
        0.01: {model.lr: 0.01}
        0.03: {model.lr: 0.03}
        0.1: {model.lr: 0.1}
        0.3: {model.lr: 0.3}
        1: {model.lr: 1}
    report: &accuracy {"Test accuracy, %": test/accuracy}
  rates_residual:
    title: A residual MLP at each learning rate
    set:
      data.name: fashion_mnist
      data.train_size: 10000
      data.epochs_per_round: 2
      model.network: residual
      model.network_args: {kind: mlp, depth: 4, width: 64}
      model.schedule: cosine
    vary:
      Network:
        Plain: {model.network_args.scheme: none}
        BatchNorm: {model.network_args.scheme: batch_norm}
      Learning rate: *rates
    report: *accuracy
  sigmoid:
    title: Ten sigmoid layers
    set:
      data.name: fashion_mnist
      data.train_size: 10000
      data.epochs_per_round: 4
      model.network: mlp
      model.activation: sigmoid
      model.network_args: {hidden: [100, 100, 100, 100, 100, 100, 100, 100, 100, 100]}
      model.schedule: cosine
      tune: {model.lr: [0.03, 0.1, 0.3, 1]}
    vary:
      Network:
        Plain: {}
        BatchNorm: {model.network_args.batch_norm: true}
    report: *accuracy
  statistics:
    title: Test accuracy with each kind of statistics
    set:
      data.name: cifar10
      data.train_size: 5120
      data.epochs_per_round: 3
      model.network_args: {stride: 4}
      model.lr: 0.03
      model.channels_last: true
      trainer.precision: bf16-mixed
      callbacks.CompareStatistics: {}
    vary:
      Batch size:
        16: {data.batch_size: 16}
        128: {}
    report:
      Last batch: statistics/last_accuracy
      Moving average: statistics/moving_accuracy
      Population: statistics/population_accuracy
    panels: [{y: [Last batch, Moving average, Population], axes: {ylabel: "Test accuracy, %"}}]
