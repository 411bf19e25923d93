title: SELU, Snake, SIREN, rational and other activations
studies:
  selu:
    title: 50 plain layers, at initialisation
    median: true
    set:
      data.name: fashion_mnist
      data.train_size: 1024
      data.epochs_per_round: 1
      data.val_every: 3
      model.lr: 0
      model.network: logistic
      model.stack: {depth: 50, width: 256, activation: selu, gain: 1}
      callbacks.Profile: {kind: activation}
    vary:
      Activation:
        SELU: {}
        SELU, gain 0.75: {model.stack.gain: 0.75}
        ELU: {model.stack.activation: elu}
        ReLU, gain √2: {model.stack.activation: relu, model.stack.gain: 1.414}
    report: {Mean at layer 50: profile/mean, Variance: profile/variance}
    panels: [{x: step, y: profile/variance, axes: {yscale: log, xlabel: Layer, ylabel: Variance}}]
  classifier:
    title: One classifier with each activation
    set:
      data.name: cifar10
      data.train_size: 5000
      data.epochs_per_round: 4
      data.val_every: 2
      model.network: convnet
      model.network_args: {hidden: [16, 32, 64], strides: [2, 2, 2]}
      model.schedule: one_cycle
      model.channels_last: true
      trainer.precision: bf16-mixed
      tune: {model.lr: [0.005, 0.02]}
    vary:
      Activation:
        relu: {model.activation: relu}
        leaky_relu: {model.activation: leaky_relu}
        prelu: {model.activation: prelu}
        rrelu: {model.activation: rrelu}
        elu: {model.activation: elu}
        selu: {model.activation: selu}
        gelu: {model.activation: gelu}
        silu: {model.activation: silu}
        swish: {model.activation: swish}
        tanh: {model.activation: tanh}
        sigmoid: {model.activation: sigmoid}
        snake: {model.activation: snake}
        sine: {model.activation: sine}
        rational: {model.activation: rational}
    report: {"Test accuracy, %": test/accuracy}
  periodic:
    title: sin x beyond the training range
    median: true
    seeds: 5
    tune_each_seed: true  # extrapolation depends on the seed, so each one chooses on its own validation error
    tune_by: val/loss
    set: &regression
      model.class: Regressor
      model.depth: 1
      data.class: PeriodicData
      trainer.max_epochs: 1500
      callbacks.Predictions: {}
    vary: &periodic
      Activation:
        ReLU: {model.activation: relu, tune: &plain {model.lr: [0.03, 0.1], model.depth: [1, 2]}}
        tanh: {model.activation: tanh, tune: *plain}
        Snake: {model.activation: snake, tune: {model.lr: [0.03, 0.1], model.activation_options.a: [10, 20]}}
        SIREN: {model.activation: sine, tune: {model.lr: [0.003, 0.01], model.activation_options.omega: [30, 80]}}
    report: {RMS test error: prediction/rms_error}
    panels:
      - title: sin x, trained on 1/3 ≤ |input| ≤ 1
        x: prediction/x
        y: prediction/y
        band: false
        axes: {ylim: [-3, 3], xlabel: Input, ylabel: Median prediction}
  seasonal:
    title: Mauna Loa CO₂, four to six years after the training data
    median: true
    tune_by: val/loss
    set: {<<: *regression, data.class: MaunaLoaData}
    vary: *periodic
    report: {"RMS test error, ppm": prediction/rms_error}
    panels: []
  rational:
    title: A smooth function, with four hidden layers
    median: true
    tune_by: val/loss
    set:
      model.class: Regressor
      model.in_features: 2
      model.depth: 4
      data.class: SolitonData
      trainer.max_epochs: 125
      tune: {model.lr: [0.01, 0.03]}
    vary:
      Activation:
        ReLU: {model.activation: relu}
        Rational: {model.activation: rational}
      Width:
        8: {model.width: 8}
        16: {model.width: 16}
        48: {model.width: 48}
    report: {Squared test error: test/loss, Parameters: parameters}
    panels: [{axes: {yscale: log}}]
