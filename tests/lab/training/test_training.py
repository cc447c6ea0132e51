import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from fabula import BadInput, FabulaError, aio
from fabula.agents.life import trained_policy
from fabula.lab.training.methods import METHODS, sample_hyperparameters
from fabula.policies.life.features import build_feature_matrix, describe_actions, shortlist_actions
from fabula.policies.life.issue_generator import generate_builtin_issue
from fabula.policies.life.view import View
from fabula.scenarios.life.issue import UserState
from support.commands import run_cli, run_cli_json
from support.life import build_knee_pain_issue
from support.tiny_model import save_tiny_model

SMALL_RUN_OPTIONS = {"train_on": ["shopping"], "bundles": 6, "test_issues": 3, "steps": 20, "trials": 1, "seeds": 1}
CHECKPOINT_PATH = Path("out/ecpo/policy.safetensors")


async def test_missing_train_extra_error_names_install_command(monkeypatch):
    monkeypatch.setattr(trained_policy, "find_spec", lambda name: None)
    with pytest.raises(BadInput, match=r"make train`, or pip install '.*\[train\]'"):
        await aio.life_train()


def test_scorer_inputs_do_not_depend_on_hidden_state():
    issue = generate_builtin_issue("travel", 7, 0)
    first, second = (
        View.from_issue(issue),
        View.from_issue(replace(issue, hidden_user_state=UserState(("nature",)), candidate_actions=())),
    )
    assert np.array_equal(build_feature_matrix(first), build_feature_matrix(second))
    assert describe_actions(first, shortlist_actions(first)) == describe_actions(second, shortlist_actions(second))


def test_all_methods_sample_the_same_rates_and_betas():
    assert (
        len(
            {
                tuple((trial["rate"], trial["beta"]) for trial in sample_hyperparameters(method, 4, 0.01))
                for method in METHODS.values()
            }
        )
        == 1
    )


@pytest.mark.extras
async def test_training_improves_policy_and_its_episodes_replay_without_checkpoint():
    options = ["--train-on", "shopping", "--trials", 1, "--seeds", 2, "--out", "out"]
    training = run_cli_json("life", "train", *options, "--steps", 200)
    assert list(training["methods"]) == ["ecpo", "counterfactual_dpo"] and training["failure_ratio"]
    one_step_training = await aio.life_train("ecpo", **SMALL_RUN_OPTIONS | {"steps": 1, "test_issues": 20})
    assert training["methods"]["ecpo"]["intervals"]["CRS"][0] > one_step_training.methods["ecpo"].intervals["CRS"][1]
    benchmark = await aio.life_bench(["trained/out/ecpo"], domains=["shopping"], split="test")
    assert training["methods"]["ecpo"]["CRS_by_seed"][0] == benchmark.policies["trained/out/ecpo"].CRS
    result = await aio.run("shopping_001", use={"planning": "trained/out/ecpo"})
    swapped = await aio.fork(result.episode, use={"planning": "trained/out/counterfactual_dpo"})
    assert (result.status, swapped.status, result.model_calls) == ("completed", "completed", 0)
    shutil.rmtree("out")
    assert (await aio.verify(result.episode)).identical and (await aio.verify(swapped.episode)).identical


@pytest.mark.extras
async def test_every_method_and_ablation_trains_and_reranker_loads():
    from fabula.agents.life.scorers.checkpoint import read_checkpoint

    training = await aio.life_train(["main", "ablations"], out="out", test_on=["renovation"], **SMALL_RUN_OPTIONS)
    assert training.methods.keys() == METHODS.keys()
    weights = (
        read_checkpoint(Path(method.folder, CHECKPOINT_PATH.name))[1]["policy.0.weight"]
        for method in training.methods.values()
    )
    assert len({weight.sum().item() for weight in weights}) == len(METHODS)
    benchmark = await aio.life_bench(["trained/out/reward_reranker"], domains=["renovation"], split="test", issues=3)
    assert benchmark.policies["trained/out/reward_reranker"].utility == training.methods["reward_reranker"].utility


@pytest.mark.extras
async def test_interrupted_training_resumes_to_identical_weights():
    def interrupt_training(completed_steps, total_steps):
        if completed_steps == 11:
            raise FabulaError("stopped")

    await aio.life_train("ecpo", out="whole", **SMALL_RUN_OPTIONS)
    with pytest.raises(FabulaError, match="stopped"):
        await aio.life_train("ecpo", out="out", on_progress=interrupt_training, **SMALL_RUN_OPTIONS)
    from fabula.agents.life.scorers.checkpoint import read_checkpoint

    assert read_checkpoint(CHECKPOINT_PATH)[0].step == 10
    await aio.life_train("ecpo", out="out", **SMALL_RUN_OPTIONS)
    assert CHECKPOINT_PATH.read_bytes() == Path("whole/ecpo", CHECKPOINT_PATH.name).read_bytes()
    with pytest.raises(BadInput, match="holds ecpo from other data or settings"):
        await aio.life_train("ecpo", out="out", **SMALL_RUN_OPTIONS | {"bundles": 7})


@pytest.mark.extras
async def test_non_finite_loss_stops_training_and_keeps_last_finite_checkpoint(monkeypatch):
    from fabula.agents.life.scorers.checkpoint import read_checkpoint
    from fabula.lab.training import loss

    original_ecpo, factors = loss.ecpo, iter([1] * 7 + [float("nan")])
    monkeypatch.setattr(loss, "ecpo", lambda *arguments: original_ecpo(*arguments) * next(factors))
    with pytest.raises(FabulaError, match=r"not finite at step 8.*keeps the last good checkpoint"):
        await aio.life_train("ecpo", out="out", **SMALL_RUN_OPTIONS)
    metadata, tensors = read_checkpoint(CHECKPOINT_PATH)
    assert metadata.step == 6 and all(tensor.isfinite().all() for tensor in tensors.values())


@pytest.mark.extras
async def test_incompatible_checkpoint_is_rejected():
    from fabula.agents.life.scorers.checkpoint import read_checkpoint, save_checkpoint

    await aio.life_train("ecpo", out="out", **SMALL_RUN_OPTIONS)
    metadata, tensors = read_checkpoint(CHECKPOINT_PATH)
    save_checkpoint(
        Path("narrow", CHECKPOINT_PATH.name), metadata, tensors | {"policy.0.weight": tensors["policy.0.weight"][:, :3]}
    )
    save_checkpoint(Path("old", CHECKPOINT_PATH.name), replace(metadata, features=("spend",)), tensors)
    CHECKPOINT_PATH.write_bytes(b"not a checkpoint")
    messages = {
        "narrow": "other names or shapes",
        "old": "features differ",
        "out/ecpo": "no checkpoint",
        "out": "give out/ecpo",
    }
    for directory, message in messages.items():
        with pytest.raises(BadInput, match=message):
            await aio.run("travel_007", use={"planning": f"trained/{directory}"})


@pytest.mark.extras
async def test_language_model_trains_only_its_adapter_and_loads_as_policy():
    from fabula.agents.life.scorers.checkpoint import read_checkpoint

    model = save_tiny_model(Path("tiny").absolute(), 2_000)
    training = await aio.life_train(
        "ecpo", scorer=model, out="out", **SMALL_RUN_OPTIONS | {"steps": 3, "test_issues": 1}
    )
    weights = {
        name: tensor for name, tensor in read_checkpoint(CHECKPOINT_PATH)[1].items() if name.startswith("policy.")
    }
    assert list(training.methods) == ["ecpo", "untrained"] and all("lora" in name for name in weights)
    assert any(tensor.any() for name, tensor in weights.items() if "lora_B" in name), (
        "lora_B weights are initialized to zero"
    )
    assert (await aio.run("shopping_001", use={"planning": "trained/out/ecpo"})).status == "completed"


@pytest.mark.extras
async def test_trl_trains_on_exported_bundles_and_critic_data():
    import datasets
    import trl

    model = save_tiny_model(Path("tiny").absolute(), 8_000).removeprefix("local/")
    assert await aio.life_export("bundles.jsonl", bundles=1) > 10
    run_cli(
        "life",
        "repair",
        (await build_knee_pain_issue()).episode,
        "--cause",
        "missing_or_bad_clarification",
        "--data",
        "critic.jsonl",
    )
    for name in ("bundles.jsonl", "critic.jsonl"):
        dataset = datasets.load_dataset("json", data_files=name, split="train", cache_dir="cache")
        settings = trl.DPOConfig(
            "run",
            max_steps=1,
            per_device_train_batch_size=1,
            max_length=None,
            use_cpu=True,
            bf16=False,
            report_to=[],
            save_strategy="no",
        )
        assert trl.DPOTrainer(model, args=settings, train_dataset=dataset).train().training_loss == pytest.approx(
            np.log(2), abs=0.01
        )


@pytest.mark.extras
def test_closed_loop_example_produces_corrections():
    example = Path(__file__).parents[3] / "examples" / "closed_loop.py"
    process = subprocess.run([sys.executable, example, "--episodes", "12"], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout.splitlines()[-1])["corrections"] > 0
