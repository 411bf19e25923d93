title: Warm starts generalise worse, and shrink-and-perturb repairs them (Ash and Adams 2020)
set:
  data.name: cifar10
  data.rounds: [2000, 4000]
  data.epochs_per_round: 12
  data.val_every: 5
  data.batch_size: 100
  model.network_args: {stride: 4}
  model.channels_last: true
  trainer.precision: bf16-mixed
  callbacks.ShrinkAndPerturb: {shrink: 1, perturb: 0}  # a warm start, with a new optimiser
studies:
  gap:
    title: The gap between a fresh and a warm start
    vary:
      Network:
        ResNet: {}
        MLP: {model.network: mlp, model.network_args: {hidden: [100, 100]}, data.epochs_per_round: 30}
        Logistic: {model.network: logistic, model.network_args: {}, data.epochs_per_round: 30}
      Optimiser:
        SGD: {model.optimizer: sgd, model.lr: 0.01}
        Adam: {}
      Start: &starts
        Fresh: {data.rounds: [4000], callbacks.ShrinkAndPerturb: null}
        Warm: {}
    report: &accuracy {"Test accuracy, %": test/accuracy}
  first_round:
    title: The damage against the length of the first round
    vary:
      Epochs on half of the data:
        0: {data.rounds: [4000], callbacks.ShrinkAndPerturb: null}
        1: {data.first_epochs: 1}
        3: {data.first_epochs: 3}
        6: {data.first_epochs: 6}
        12: {}
    report: *accuracy
  regularisers:
    title: Other regularisers against the gap
    vary:
      Regulariser:
        L2 0.001: {model.weight_decay: 0.001}
        L2 0.01: {model.weight_decay: 0.01}
        Confidence penalty 0.1: {model.confidence_penalty: 0.1}
        Adversarial 1/255: {model.adversarial: 0.0039}
      Start: *starts
    report: *accuracy
  shrink:
    title: Accuracy, weight correlation and gradient imbalance against the shrink
    set: {callbacks.WarmStartMonitor: {every_n_train_steps: 40}}
    vary:
      Shrink:
        0.1: {callbacks.ShrinkAndPerturb: {shrink: 0.1}}
        0.3: {callbacks.ShrinkAndPerturb: {shrink: 0.3}}
        0.6: {callbacks.ShrinkAndPerturb: {shrink: 0.6}}
        1: {}
    report:
      Test accuracy, %: test/accuracy
      Weight correlation: warm_start/weight_correlation
      Opening gradient norm, new ÷ old: at 1 warm_start/grad_ratio
    panels:
      - {title: Accuracy against the shrink}
      - {title: Correlation of the weights before and after round two, y: Weight correlation}
      - title: Gradient imbalance in round two, for each shrink
        x: step
        y: warm_start/grad_ratio
        axes: {ylabel: "Gradient norm, new ÷ old"}
  kept:
    title: Training accuracy straight after a shrink
    set: {data.rounds: [2000], callbacks.ShrinkAndPerturb: null, callbacks.ShrinkSweep: {}}
    vary:
      Network:
        ResNet: {}
        MLP: {model.network: mlp, model.network_args: {hidden: [100, 100]}, data.epochs_per_round: 30}
    report:
      Shrink 1: at 7 kept/accuracy
      Shrink 0.6: at 5 kept/accuracy
      Shrink 0.3: at 3 kept/accuracy
      Shrink 0.1: at 1 kept/accuracy
      Shrink 0.6, stale statistics: at 5 kept/stale_accuracy
    panels: [{x: kept/shrink, y: kept/accuracy, axes: {xlabel: Shrink, ylabel: "Training accuracy, %"}}]
  fixed_data:
    title: Shrinking at every step, as a regulariser on fixed data
    set: {data.rounds: [4000], callbacks.ShrinkAndPerturb: null, callbacks.RecalibrateBatchNorm: {}}
    vary:
      Regulariser:
        None: {}
        Weight decay: {model.optimizer: adamw, tune: {model.weight_decay: [1, 3, 10]}}
        Shrink and perturb:
          callbacks.ShrinkAndPerturb: {perturb: 0.001, every_n_train_steps: 1}
          tune: {callbacks.ShrinkAndPerturb.shrink: [0.999, 0.997, 0.99]}
    report: *accuracy
