title: Nine outputs and an SVD predict rotations best (Levinson et al. 2020)
studies:
  representations:
    title: The rotation between two point clouds
    median: true
    tune_by: val/degrees
    set:
      model.class: RotationRegressor
      data.class: PointCloudData
      data.samples: 16384
      trainer.max_epochs: 4
      tune: {model.lr: [0.003, 0.01]}
    vary:
      Representation:
        SVD-Train: {model.representation: svd}
        SVD-Inference: {model.representation: svd_inference}
        6D: {model.representation: 6d}
        Quaternion: {model.representation: quaternion}
        Axis-angle: {model.representation: axis_angle}
        Euler: {model.representation: euler}
    report: {"Mean test error, degrees": test/degrees}
    panels: [{axes: {ylim: [0, null]}}]
