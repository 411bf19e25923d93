import os

# The libraries are used offline, and must not report home. Only the pretrained weights are downloaded.
os.environ.update(
    COMET_DISABLE_AUTO_LOGGING="1",
    COMET_ERROR_TRACKING_ENABLE="false",
    COMET_START_ONLINE="0",  # Lightning's `online=False` would record nothing
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    LIGHTLY_DID_VERSION_CHECK="True",
    MLFLOW_DISABLE_TELEMETRY="true",
    TOKENIZERS_PARALLELISM="false",
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="offline",
    WANDB_X_DISABLE_MACHINE_INFO="true",
    WANDB_X_DISABLE_STATS="true",
)
