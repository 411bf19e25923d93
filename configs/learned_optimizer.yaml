# Meta-trains the LSTM optimiser on small digit classifiers. LearnedOptimizer loads the checkpoint.
#   nnlab fit --config configs/learned_optimizer.yaml
seed_everything: 0
model:
  class_path: lightning_nnlab.models.meta_learner.MetaLearner
  init_args:
    activation: sigmoid
    unroll: 20
data:
  class_path: lightning_nnlab.data.episodes.EpisodeData
  init_args:
    task: digits
    episodes: 50
    steps: 100
trainer:
  max_epochs: 2
