"""Both engines compute the same steps, on every kind of mesh."""

from contextlib import closing

import harness
import numpy as np
import pytest
import shapes
from shapes import run

import mesh_dalle
from mesh_dalle.config.loading import replace
from mesh_dalle.engines.choice import open_engine
from mesh_dalle.models import sampler
from mesh_dalle.models.transformer import Transformer
from mesh_dalle.runs.checkpoints import Checkpoint
from mesh_dalle.runs.stored_model import StoredModel
from mesh_dalle.runtime.compat import tf
from mesh_dalle.training import assessment
from mesh_dalle.training.inputs import find_inputs

MESHES = {
    "one device": {},
    "data:2": {"mesh_shape": "data:2"},
    "model:2": {"mesh_shape": "model:2"},
    "data:2,model:2": {"mesh_shape": "data:2,model:2"},
    "a split embed_dim": {"mesh_shape": "a:2,b:2", "layout": "embed_dim:a,heads:b,intermediate_expanded:b,vocab_dim:b"},
}
MICROBATCHES, RECOMPUTE = {"tokens_per_mb_per_replica": 1}, {"recompute_grad": True}
ADAFACTOR = {"optimizer": "adafactor", "lr": 0.01}


def dalle(mesh, **keys):
    return harness.dalle_config(**MESHES[mesh], **harness.NOISY, **keys)


def vae(mesh, **keys):
    return harness.vae_config(**MESHES[mesh], kl_weight=1, **keys)


TRAINING = {
    "one device": dalle("one device", attention=["dense", "conv"], ema_decay=0.5, weight_decay=0.1, z_loss=1e-3),
    "data:2": dalle("data:2", attention="column", n_layers=1, **MICROBATCHES),
    "model:2": dalle("model:2", attention="row", n_layers=1, n_embd=32, beta_1=0.5, **ADAFACTOR),
    "data:2,model:2": dalle("data:2,model:2", attention=["conv", "row"], qk_norm=True, **MICROBATCHES, **RECOMPUTE),
    "a split embed_dim": dalle("a split embed_dim", n_layers=1, qk_norm=True, **RECOMPUTE),
    "one head a device": harness.dalle_config(mesh_shape="model:4", n_heads=4, n_layers=1, **harness.NOISY),
    "a text encoder": dalle("a split embed_dim", n_layers=1, **harness.WITH_ENCODER),
    "sharp VAE": vae("data:2", **harness.SHARP),
    "FSQ VAE": harness.vae_config(mesh_shape="data:2", quantizer="fsq", num_tokens=32, split_optimizer_state=True),
    "split optimizer state": dalle(
        "data:2,model:2", n_layers=1, split_optimizer_state=True, ema_decay=0.5, **MICROBATCHES
    ),
    "Muon": dalle(
        "data:2,model:2", n_layers=1, optimizer="muon", split_optimizer_state=True, **harness.ROTARY_AND_FACTORED
    ),
    "split weights": dalle("data:2,model:2", optimizer="muon", split_weights=True, ema_decay=0.5, **RECOMPUTE),
    "VAE with split weights": vae("data:2", split_weights=True, **MICROBATCHES),
    "VAE with Muon": vae("data:2", optimizer="muon"),
    "residual VAE": vae("data:2", usage_weight=0.1, train_gumbel_hard=True, ema_decay=0.5),
    "bottleneck VAE": vae(
        "one device", block_type="bottleneck", reconstruction_loss="logit_laplace", **MICROBATCHES, **RECOMPUTE
    ),
}


class FiveSteps:
    """A loop that keeps each step's sums, and saves at the end."""

    step, last_step = 0, 5

    def __init__(self, folder):
        self.sums, self.checkpoint = [], Checkpoint(str(folder), 5)

    def begin(self):
        pass

    def record(self, step, sums):
        self.step = step
        self.sums.append(sums)

    def needs_pause(self, step):
        return step == 5

    def pause(self, state):
        state.save(self.checkpoint)
        return False


def five_steps(engine, config, folder):
    folder.mkdir()
    engine, loop = open_engine(engine), FiveSteps(folder)
    batches = [harness.random_batch(config, step) for step in range(5)]
    stacked = {name: np.stack([batch[name] for batch in batches]) for name in batches[0]}
    job = engine.job(replace(config, {"model_path": str(folder)}))
    with closing(engine.trainer(job, lambda step: tf.data.Dataset.from_tensor_slices(stacked))) as trainer:
        trainer.train(loop)
    return [np.concatenate([np.ravel(sums[name]) for name in sorted(sums)]) for sums in loop.sums], loop.sums


@pytest.mark.slow_unless("model:2", "residual VAE")
@pytest.mark.parametrize("config", TRAINING.values(), ids=TRAINING)
def test_five_noisy_steps_give_the_same_losses_and_checkpoint_on_both_engines(config, tmp_path):
    (found, xla), (expected, estimator) = (five_steps(name, config, tmp_path / name) for name in ("xla", "estimator"))
    losses = [[sums["loss"].item() / config.train_batch_size for sums in steps] for steps in (xla, estimator)]
    np.testing.assert_allclose(*losses, rtol=0, atol=1e-4)
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)  # every other figure that is logged
    variables = [shapes.variables(tmp_path / name) for name in ("xla", "estimator")]
    harness.assert_same_variables(*variables, 1e-4)
    assert len(xla) == 5 and all(x.dtype == variables[1][name].dtype for name, x in variables[0].items())


@pytest.mark.slow_unless("model:2-row")
@pytest.mark.parametrize(
    ("mesh", "attention"), zip(MESHES, [["dense", "conv"], "column", "row", "conv", "dense"], strict=True), ids=str
)
def test_the_sampler_gives_the_same_logits_and_tokens_on_both_engines(mesh, attention):
    config = harness.dalle_config(
        attention=attention, **MESHES[mesh], **harness.ROTARY_AND_FACTORED if attention == "conv" else {}
    )
    inputs = harness.sampling_inputs(config, top_k=20, top_p=0.9)

    def sample(mesh, batch):
        model = Transformer(mesh, config, training=False)
        return sampler.sample(model, batch, two_passes=True, keep_logits=True)._asdict()

    program = harness.mesh_program(config, inputs, sample)
    weights, expected = program.shake(), program(inputs)
    found = harness.run_on("xla", config, inputs, sample, weights)
    np.testing.assert_array_equal(found["tokens"], expected["tokens"])
    np.testing.assert_allclose(found["logits"], expected["logits"], rtol=0, atol=1e-4)
    np.testing.assert_allclose(found["score"], expected["score"], rtol=0, atol=1e-4)


@pytest.mark.slow_unless("dalle-data:2,model:2")
@pytest.mark.parametrize(("kind", "mesh"), [*(("dalle", mesh) for mesh in MESHES), ("vae", "data:2")])
def test_evaluation_gives_the_same_figures_on_both_engines(project, kind, mesh):
    def figures(engine):
        model = StoredModel.open(str(getattr(project, kind)))
        inputs = find_inputs(model.config, engine.processes, model)
        split = inputs.for_steps(engine).train
        job = engine.job_for_stored(model.config, MESHES[mesh])
        assert split.records % job.config.eval_batch_size  # so that the last batch is padded
        with closing(engine.runner(job, model.checkpoint)) as runner:
            return assessment.measure(runner, split, assessment.batch_count(job.config, split, None))

    assert figures(open_engine("xla")) == pytest.approx(figures(open_engine("estimator")), abs=1e-4)


def test_encoding_gives_the_same_token_cache_on_both_engines(project, tmp_path):
    dataset = {"train_path": project.dataset, "random_crop": 0.7}
    for engine in ("xla", "estimator"):
        keys = {"token_cache": tmp_path / engine, "dataset": dataset, "crops_per_image": 2}
        run("encode", *project.command("dalle", tmp_path / "run", **keys)[1:], "--engine", engine)
    assert shapes.files(tmp_path / "xla") == shapes.files(tmp_path / "estimator") != {}


def test_a_split_model_draws_and_encodes_as_the_estimator_does(project):
    models = [
        mesh_dalle.load(project.dalle, engine="xla", mesh_shape="data:2,model:2", predict_batch_size=3),
        mesh_dalle.load(project.dalle),
    ]
    found, expected = (model.generate(["red square", "blue circle"], n=3, guidance=2, seed=1) for model in models)
    np.testing.assert_allclose(found, expected, atol=1)
    split_vae = mesh_dalle.load(project.vae, engine="xla", mesh_shape="data:2")
    np.testing.assert_array_equal(split_vae.encode(expected[:5]), models[1].encode(expected[:5]))
    models[0].close()
    np.testing.assert_array_equal(models[0].encode(expected), models[1].encode(expected))  # it loads again


@pytest.mark.slow_unless("vae-estimator-xla")
@pytest.mark.parametrize(("kind", "first", "second"), [("vae", "estimator", "xla"), ("dalle", "xla", "estimator")])
def test_a_run_changes_engine_half_way(project, tmp_path, kind, first, second):
    crops = {"dataset": {"train_path": project.dataset, "random_crop": 0.8, "random_flip": True}}
    keys = {"train_steps": 6, "lr_decay_end": 6, "lr": 1e-3, "ema_decay": 0.9, "eval_steps": 1, "steps_per_eval": 3}
    keys |= crops | {"temp_anneal_steps": 6} if kind == "vae" else harness.NOISY
    run(*project.command(kind, tmp_path / "unbroken", **keys))
    command = project.command(kind, tmp_path / "changed", **keys)
    run(*command, "--engine", first, "--set", "train_steps=3")
    assert "from step 3" in run(*command, "--engine", second).err
    harness.assert_same_variables(*(shapes.variables(tmp_path / name) for name in ("changed", "unbroken")), 1e-4)
    found, expected = (shapes.logged(tmp_path / name, "loss", "evaluations.jsonl") for name in ("changed", "unbroken"))
    assert found == pytest.approx(expected, abs=1e-4) and len(found) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "with_the_split"),
    [({"n_layers": 9, "positions": "rotary", **MICROBATCHES}, RECOMPUTE), ({"bf_16": True}, {})],
    ids=["in a loop", "gathered in bfloat16"],
)
def test_split_weights_train_as_whole_ones_do(keys, with_the_split, tmp_path):
    whole = harness.dalle_config(attention=["row", "dense"], embed_dropout=0.1, mesh_shape="data:2,model:2", **keys)
    split = replace(whole, {"split_weights": True, **with_the_split})
    (found, _), (expected, _) = (five_steps("xla", x, tmp_path / name) for name, x in {"a": split, "b": whole}.items())
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)
    harness.assert_same_variables(shapes.variables(tmp_path / "a"), shapes.variables(tmp_path / "b"), 1e-4)
