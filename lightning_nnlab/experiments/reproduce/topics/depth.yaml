title: Deep residual networks without normalisation (De and Smith 2020, Shao et al. 2020)
set:
  data.name: fashion_mnist
  data.val_every: 3
  model.network: residual
  model.network_args: {kind: mlp, width: 64}
  model.optimizer: sgd
  model.weight_decay: 0.0005
  model.schedule: cosine
studies:
  variance:
    title: The mean square after each block, at initialisation
    median: true
    set:
      data.train_size: 1024
      data.epochs_per_round: 1
      model.lr: 0
      model.network_args: {kind: mlp, width: 400, branch_layers: 1}
      model.network_args.depth: 20
      callbacks.Profile: {kind: residual}
    vary:
      Scheme:
        None: {model.network_args.scheme: none}
        BatchNorm: {model.network_args.scheme: batch_norm}
        SkipInit: {model.network_args.scheme: skipinit}
    report: {Block 1: at 1 profile/mean_square, Block 10: at 10 profile/mean_square, Block 20: profile/mean_square}
    panels: [{x: step, y: profile/mean_square, axes: {yscale: log, xlabel: Block, ylabel: Mean square}}]
  schemes:
    title: 102 layers under each scheme
    set:
      data.train_size: 10000
      data.epochs_per_round: 3
      model.network_args.depth: 50
      tune: {model.lr: [0.001, 0.01, 0.03, 0.1]}
    vary:
      Scheme:
        None: {model.network_args.scheme: none}
        ÷ √2: {model.network_args.scheme: sqrt2}
        BatchNorm: {model.network_args.scheme: batch_norm}
        SkipInit: {model.network_args.scheme: skipinit}
        RescaleNet: {model.network_args.scheme: rescale}
    report: &accuracy {"Test accuracy, %": test/accuracy}
  batch_size:
    title: 18 layers at each batch size and learning rate
    set: {data.train_size: 8192, data.epochs_per_round: 3, model.network_args.depth: 8}
    vary:
      Scheme:
        BatchNorm: {model.network_args.scheme: batch_norm}
        SkipInit: {model.network_args.scheme: skipinit}
      Batch:
        batch 32: {data.batch_size: 32}
        batch 128: {}
        batch 1024: {data.batch_size: 1024}
      Learning rate:
        0.01: {model.lr: 0.01}
        0.03: {model.lr: 0.03}
        0.1: {model.lr: 0.1}
        0.3: {model.lr: 0.3}
        1: {model.lr: 1}
    report: *accuracy
  small_batches:
    title: 10 layers on 1,000 images, in batches of 8
    set:
      data.train_size: 1000
      data.epochs_per_round: 12
      data.batch_size: 8
      model.network_args.depth: 4
      tune: {model.lr: [0.001, 0.003, 0.01]}
    vary:
      Scheme:
        BatchNorm: {model.network_args.scheme: batch_norm}
        SkipInit: {model.network_args.scheme: skipinit}
        SkipInit with dropout: {model.network_args.scheme: regularized_skipinit}
    report: *accuracy
  dead_units:
    title: Dead ReLUs in a plain network, at initialisation
    set:
      data.train_size: 1024
      data.epochs_per_round: 1
      model.lr: 0
      model.network: logistic
      model.network_args: {}
      model.stack: {depth: 50, width: 256, activation: relu, gain: 1.414}
      callbacks.Profile: {kind: activation}
    vary:
      Network:
        He: {}
        Pre-bias: {model.stack.pre_bias: true, model.stack.gain: 1.713}
    report: {"Dead at layer 5, %": at 5 profile/dead, Layer 20: at 20 profile/dead, Layer 50: profile/dead}
    panels: [{x: step, y: profile/dead, axes: {xlabel: Layer, ylabel: "Dead units, %"}}]
