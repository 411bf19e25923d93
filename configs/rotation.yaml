# Predicts the rotation between two point clouds; val/degrees is the mean error.
#   nnlab fit --config configs/rotation.yaml
seed_everything: 0
model:
  class_path: lightning_nnlab.models.rotation.RotationRegressor
  init_args:
    representation: svd  # or svd_inference, 6d, quaternion, axis_angle, euler
    lr: 0.01
data:
  class_path: lightning_nnlab.data.point_clouds.PointCloudData
trainer:
  max_epochs: 2
