"""The whole of `run`, with the real trainer on this machine's CPU."""

import json
import re
import shutil

from mesh_dalle import bundle

STEPS = 600


def test_a_training_that_is_preempted_twice_finishes_and_leaves_no_tpu(tpu, service, vm, clock, tmp_path):
    (vm.bucket / "images").mkdir()
    for image in sorted((bundle.EMOJI_CAPTIONS.parent / "images").iterdir())[:16]:
        shutil.copy(image, vm.bucket / "images")
    config = {
        "model_type": "vae",
        "model_path": "gs://bucket/a run",
        "dataset": {"train_path": "gs://bucket/images/*.png", "image_size": 8},
        "num_tokens": 8,
        "convblocks": [[1, 8]],
        "train_batch_size": 8,
        "eval_steps": 0,
        "train_steps": STEPS,
        "iterations": 10,
        "steps_per_checkpoint": 20,
    }
    (tmp_path / "vae.json").write_text(json.dumps(config))
    metrics = vm.bucket / "a run" / "metrics.jsonl"

    def logged_steps():
        lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
        return [json.loads(line)["step"] for line in lines]

    preempted_at = []

    def preempt():
        service.preempt("one")
        preempted_at.append(logged_steps()[-1])
        assert not vm.home.exists()

    def past_a_checkpoint(trainer):
        return len(vm.calls("trainer")) == trainer and max(logged_steps(), default=0) >= 40 + sum(preempted_at)

    clock.real_pause = 0.1
    clock.when(lambda: past_a_checkpoint(1), preempt)
    clock.when(lambda: len(preempted_at) == 1 and past_a_checkpoint(2), preempt)

    result = tpu("run one --accelerator v3-8 --spot --model", tmp_path / "vae.json")

    assert result.status == 0, result.err
    assert len(preempted_at) == 2 and preempted_at[1] < STEPS
    assert logged_steps() == list(range(10, STEPS + 1, 10))
    assert list(metrics.parent.glob(f"*-{STEPS}.index"))
    resumed_at = [int(step) for step in re.findall(r"Resuming .*?step (\d+)", result.err)]
    assert len(resumed_at) == 2 and 0 < resumed_at[0] < resumed_at[1]
    assert [body["schedulingConfig"] for _, _, body in service.sent("POST")] == [{"spot": True}] * 3
    assert service.left() == [] and "BILLING" not in result.err
