"""Real processes over gloo on loopback: DDP, FSDP and FSDP2 against one process."""

import pytest
import torch
import torch.multiprocessing as mp
from pytorch_lightning.strategies import DDPStrategy

from lightning_nnlab.functional import corrupt_labels
from tests import kit
from tests.conformance import promises, ranks_worker
from tests.conformance.catalogue import CALLBACKS, build

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.xdist_group("ranks")]
every_strategy = pytest.mark.parametrize("strategy", ranks_worker.STRATEGIES)
NOISY = corrupt_labels(kit.blobs().tensors[1], 0.3).tolist()


def _start(rank, root, world, port):
    ranks_worker.main(root, rank, world, port)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """`runs[world][rank][scenario]`, and the folder of each world under `runs[world, "root"]`."""
    found = {}
    for world in (1, 2, 3):
        root = tmp_path_factory.mktemp(f"world{world}")
        mp.start_processes(_start, (str(root), world, ranks_worker.free_port()), world, start_method="fork")
        found[world] = [torch.load(root / f"rank{rank}.pt", weights_only=False) for rank in range(world)]
        found[world, "root"] = root
    return found


def assert_all_at_work(result, unmeasured=()):
    callbacks = build(*(name for name in CALLBACKS if name not in unmeasured))
    for callback in callbacks:
        callback.load_state_dict(result["states"][callback.name])
    promises.assert_at_work(callbacks, kit.scalars(result["logs"]))


@every_strategy
def test_an_event_gives_the_same_weights_on_1_2_and_3_ranks(runs, strategy):
    expected = runs[1][0]["event-single"]["weights"]
    assert not torch.equal(expected["net.0"], kit.Net().net[0].weight)
    for rank in (*runs[2], *runs[3]):
        promises.assert_identical(rank[f"event-{strategy}"]["weights"], expected)


@pytest.mark.parametrize(
    "scenario",
    ["all-fsdp_flat", *(f"{x}-{y}" for x in ("all", "resumed", "bf16") for y in ranks_worker.SAVING)],
)
def test_every_callback_works_and_the_ranks_agree(runs, scenario):
    first, second = (rank[scenario] for rank in runs[2])
    assert_all_at_work(first)
    assert first["states"]["ShrinkAndPerturb"]["events"] == [2, 6]
    assert first["rates"] == runs[1][0]["all-single"]["rates"][-len(first["rates"]) :]
    assert first["labels"] | second["labels"] == {index: {NOISY[index]} for index in range(72)}
    assert first["hooks"] == runs[2][0][f"event-{scenario.split('-')[1]}"]["hooks"]  # FSDP has its own
    promises.assert_identical(first["weights"], second["weights"])
    promises.assert_same_state(first["states"], second["states"])
    ours = [tag for tag in first["metrics"] if "/" in tag]
    assert [second["metrics"][x] for x in ours] == pytest.approx(
        [first["metrics"][x] for x in ours], nan_ok=True
    )


@every_strategy
def test_an_event_before_any_forward_pass(runs, strategy):
    promises.assert_identical(
        runs[2][0][f"start-{strategy}"]["weights"]["net.3"], kit.Net().net[3].weight / 2
    )


@every_strategy
def test_retrain_shrinks_about_as_far_on_two_ranks_as_on_one(runs, strategy):
    one, two = runs[1][0]["retrain-single"], runs[2][0][f"retrain-{strategy}"]
    assert two["states"]["Retrain"]["norms"] == pytest.approx(one["states"]["Retrain"]["norms"])
    assert two["states"]["Retrain"]["shrinks"] == pytest.approx(one["states"]["Retrain"]["shrinks"], abs=0.06)
    assert min(two["states"]["Retrain"]["shrinks"]) < 0.98
    promises.assert_identical(two["weights"], runs[2][1][f"retrain-{strategy}"]["weights"])


@pytest.mark.parametrize("strategy", ranks_worker.SAVING)
def test_nights_deploy_the_same_average_under_every_strategy_and_resume_exactly(runs, strategy):
    whole, resumed, idle = runs[2][0][f"nights-{strategy}"]
    promises.assert_identical(dict(whole["left"]), dict(whole["saved"]))
    promises.assert_same_state(resumed["saved"], whole["saved"], atol=1e-6, rtol=1e-5)
    promises.assert_same_state(whole["saved"], runs[2][0]["nights-ddp"][0]["saved"], atol=1e-5, rtol=1e-4)
    assert whole["state"]["events"] == [4, 10] and idle == 0
    assert not torch.equal(
        whole["state"]["night"]["unaveraged"]["net.0.weight"][0], whole["saved"]["net.0.weight"]
    )


@every_strategy
def test_monitors_change_nothing(runs, strategy):
    promises.assert_identical(*(runs[2][0][f"{x}-{strategy}"]["weights"] for x in ("all", "unwatched")))


@pytest.mark.parametrize("strategy", ranks_worker.SAVING)
def test_a_resume_is_exact(runs, strategy):
    promises.assert_identical(*(runs[2][0][f"{x}-{strategy}"]["weights"] for x in ("resumed", "all")))


@every_strategy
def test_monitors_report_the_global_batch(runs, strategy):
    """Only the first layers can be compared: later ones see BatchNorm's outputs, which depend on the local batch."""
    one, two = (
        kit.scalars(runs[1][0]["still-single"]["logs"]),
        kit.scalars(runs[2][0][f"still-{strategy}"]["logs"]),
    )
    for tag in ["alignment/misalignment", "alignment/energy_ratio", "batch_norm/gamma", "label_noise/rate"]:
        assert two[tag] == pytest.approx(one[tag], rel=1e-3), tag
    assert two["batch_norm_layers/drift/net.1"][0] == pytest.approx(
        one["batch_norm_layers/drift/net.1"][0], rel=1e-5
    )


@pytest.mark.parametrize("strategy", ranks_worker.SAVING)
def test_resuming_on_another_number_of_ranks(runs, strategy):
    path = runs[2, "root"] / f"saved-{strategy}" / "epoch=2.ckpt"
    checkpoint = torch.load(path, weights_only=True)
    if strategy != "ddp":  # Lightning keys a sharded optimiser's state in a way that a plain one cannot read
        checkpoint["optimizer_states"] = torch.load(runs[2, "root"] / "saved-ddp/epoch=2.ckpt")[
            "optimizer_states"
        ]
    torch.save(checkpoint, "moved.ckpt")
    data = kit.Growing((24, 24, 48, 48, 72), batch_size=24)
    callbacks, spy = {x.name: x for x in build(*CALLBACKS)}, kit.Spy()
    kit.fit(*callbacks.values(), spy, data=data, ckpt_path="moved.ckpt")
    assert callbacks["ShrinkAndPerturb"].events == [2, 6]
    assert spy.first_rates() == runs[1][0]["all-single"]["rates"][3:]
    assert spy.labels == {index: {NOISY[index]} for index in range(72)}


def test_the_padding_of_a_distributed_sampler(runs):
    result = runs[2][0]["padded"]
    assert_all_at_work(result)
    changed = [index for index in range(47) if NOISY[index] != index % kit.CLASSES]
    assert result["states"]["LabelNoise"]["corrupted"][:, 0].tolist() == changed


def test_a_trigger_on_one_rank_fires_on_all(runs):
    first, second = (rank["one-rank-triggers"] for rank in runs[2])
    events = first["states"]["ShrinkAndPerturb"]["events"]
    assert events == second["states"]["ShrinkAndPerturb"]["events"] and events in ([3], [4])
    promises.assert_identical(first["weights"], second["weights"])


def test_nothing_hangs_when_ranks_see_different_data(runs):
    for rank in runs[2]:
        assert rank["own-parts"]["states"]["ShrinkAndPerturb"]["events"] == [4]
        assert rank["uneven-streams"]["states"]["BatchNormMonitor"]["measurements"] == 4
    assert_all_at_work(runs[2][0]["own-parts"])


def test_samples_that_pass_between_ranks_are_no_arrival_and_ordinary_steps_make_no_collective(runs):
    for rank in runs[2]:
        assert rank["dealt-anew"]["states"]["ShrinkAndPerturb"]["events"] == [4]
        assert [rank["dealt-anew"]["metrics"][f"data/{x}"] for x in ("added", "removed")] == [4, 4]
        assert rank["collectives"][0] and len(set(rank["collectives"][1:])) == 1


def test_tensor_parallelism_is_refused_or_reported(runs):
    outcomes = runs[2][0]["tensor-parallel"]
    assert [name for name in CALLBACKS if "tensor parallelism" not in outcomes[name]] == []


def test_fsdp_is_gathered_one_unit_at_a_time(runs):
    assert runs[2][0]["gathered"] and not any(runs[2][0]["gathered"])


def test_ddp_spawn_hands_its_results_back(runs, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    callbacks, module = {x.name: x for x in build(*CALLBACKS)}, kit.Net()
    data = kit.Growing((24, 24, 48, 48, 72), build=ranks_worker.on_two_ranks)
    kit.fit(
        *callbacks.values(), model=module, data=data, devices=2, strategy=DDPStrategy(start_method="spawn")
    )
    expected = runs[2][0]["all-ddp"]
    promises.assert_same_state({name: x.state_dict() for name, x in callbacks.items()}, expected["states"])
    assert callbacks["ShrinkAndPerturb"].events == [2, 6]
    assert len(callbacks["LabelNoise"].corrupted().index) == sum(
        NOISY[i] != i % kit.CLASSES for i in range(72)
    )
