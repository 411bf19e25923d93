# Fine-tune a pretrained ResNet on your own images, one subfolder per class.
#   nnlab fit --config configs/image_folder.yaml --data.root FOLDER
seed_everything: 0
model:
  class_path: lightning_nnlab.models.ImageClassifier
  init_args:
    network: resnet18
    pretrained: true  # downloads ImageNet weights; or give the path of a state dict
    optimizer: adamw
    lr: 0.0003
    weight_decay: 0.01
    schedule: one_cycle
    channels_last: true
data:
  class_path: lightning_nnlab.data.ImageFolderData
  init_args:
    root: datasets/photos
    image_size: 224
    batch_size: 32
    flip: true
    shift: 16
trainer:
  max_epochs: 5
  callbacks:
    - class_path: lightning_nnlab.BatchNormMonitor
