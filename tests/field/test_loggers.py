"""The real clients of Weights & Biases, MLflow and Comet, offline or on a local folder."""

import json
import zipfile
from pathlib import Path

import pytest
from pytorch_lightning.loggers import CometLogger, MLFlowLogger, WandbLogger
from torch import nn
from torch.utils.data import DataLoader

from lightning_nnlab import MemorizationMonitor, recommended_monitors
from tests import kit
from tests.conformance import promises

PICTURES = {"batch_norm/depth", "signal/depth", "alignment/transfer_function", "memorization/scores"}


class Functional(nn.Module):
    """Its activation is logged as `net:relu`, which MLflow does not allow."""

    def __init__(self):
        super().__init__()
        self.body, self.head = kit.conv_net(16), nn.Linear(16, kit.CLASSES)

    def forward(self, x):
        return self.head(self.body(x).relu())


def in_wandb(logger):
    run = logger.experiment
    folder, summary = Path(run.dir), dict(run.summary)
    run.finish()
    media = folder / "media"
    pictures = {str(x.relative_to(media / "images")).rsplit("_", 2)[0] for x in media.rglob("*.png")}
    (table,) = media.rglob("findings*.table.json")
    return set(summary), pictures, str(json.loads(table.read_text())["data"])


def in_mlflow(logger):
    run = logger.experiment.get_run(logger.run_id)
    folder = Path(run.info.artifact_uri.removeprefix("file://"))
    names = [x.name for x in folder.rglob("*.png")]
    pictures = {
        tag
        for tag in (*PICTURES, "memorization/suspects")
        for x in names
        if all(y in x for y in tag.split("/"))
    }
    return set(run.data.metrics), pictures, (folder / "findings.md").read_text()


def in_comet(logger):
    logger.experiment.end()
    archive = zipfile.ZipFile(max(Path("comet").glob("*.zip"), key=lambda x: x.stat().st_mtime))
    messages = [json.loads(line)["payload"] for line in archive.read("messages.json").splitlines()]
    tags = {x["metric"]["metricName"] for x in messages if x.get("metric")}
    uploads = [x for x in messages if "upload_type" in x]
    pictures = {x["additional_params"].get("figName") for x in uploads if x["upload_type"] == "visualization"}
    return (
        tags,
        pictures,
        "".join(
            archive.read(x["file_path"]).decode()
            for x in uploads
            if x["additional_params"].get("type") == "text-sample"
        ),
    )


ONLY_WHAT_IS_LOGGED = dict.fromkeys(
    ["log_code", "log_env_details", "log_git_metadata", "log_git_patch"], False
)
LOGGERS = {
    "wandb": (lambda: WandbLogger(save_dir=".", offline=True), in_wandb),
    "mlflow": (
        lambda: MLFlowLogger(
            tracking_uri=f"sqlite:///{Path.cwd()}/mlflow.db", artifact_location=str(Path.cwd())
        ),
        in_mlflow,
    ),
    "comet": (lambda: CometLogger(offline_directory="comet", mode="create", **ONLY_WHAT_IS_LOGGED), in_comet),
}


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    """Even offline, Comet asks each cloud's metadata service where it is running."""
    monkeypatch.setattr("comet_ml.env_logging.CLOUD_METADATA_MAPPING", {})
    monkeypatch.setattr(
        "requests.Session.send", lambda _, request, **__: pytest.fail(f"a request to {request.url}")
    )


@pytest.mark.parametrize("name", LOGGERS)
def test_the_logger_gets_scalars_pictures_and_the_summary(name, monkeypatch, recwarn):
    for variable in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(variable, str(Path.cwd()))
    make, read = LOGGERS[name]
    found, weights = [], []
    for monitors in (recommended_monitors(), [MemorizationMonitor(upload_samples=True)]):
        promises.seed_everything()
        module, logger = kit.Net(Functional), make()
        kit.fit(*monitors, model=module, data=DataLoader(kit.blobs(), 16, shuffle=True), logger=logger)
        found.append(read(logger))
        weights.append(kit.weights(module))
    (tags, pictures, summary), (_, with_samples, _) = found
    assert {"signal/variance", "batch_norm/drift", "memorization/separation"} <= tags
    assert pictures == PICTURES and "memorization/suspects" in with_samples
    assert "BatchNormMonitor, SignalMonitor" in summary and "no new data arrived" in summary
    assert not [
        x for x in recwarn if "NNLab" in x.category.__name__ or "special characters" in str(x.message)
    ]
    promises.assert_identical(*weights)
    assert len(list(Path("nnlab_logs").glob("*/label_issues.csv"))) == 2
    assert len(list(Path("nnlab_logs").glob("*/label_issues.png"))) == 1
