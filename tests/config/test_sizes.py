"""The arithmetic against the real models, and the refusals that rest on it."""

import re

import harness
import numpy as np
import pytest
import shapes
from shapes import refusal, run

from mesh_dalle.config import memory, sizes
from mesh_dalle.config.extent import Extent
from mesh_dalle.config.flops import model_flops
from mesh_dalle.config.loading import load_config
from mesh_dalle.config.networks.layers import Dimension, image_dims
from mesh_dalle.config.networks.transformer import TransformerLayers
from mesh_dalle.errors import UserError
from mesh_dalle.models.ops import dimensions
from mesh_dalle.models.ops.splitting import Mesh
from mesh_dalle.models.vae import Vae
from mesh_dalle.runtime.compat import mtf, tf
from mesh_dalle.steps.optimizer import STATE_MARK
from mesh_dalle.training import capacity

FACTORED = {"optimizer": "adafactor", "ema_decay": 0.9}
CONFIGS = [
    harness.vae_config(convblocks=[[1, 8, 1], [3, 40], [2, 32]], num_tokens=48, **FACTORED),
    harness.vae_config(block_type="bottleneck", convblocks=[[3, 8, 1], [2, 16]], reconstruction_loss="logit_laplace"),
    harness.vae_config(ema_decay=0.9, n_channels=1, **harness.SHARP),
    harness.dalle_config(ema_decay=0.9, **harness.WITH_ENCODER),
    harness.vae_config(quantizer="fsq", num_tokens=128),
    harness.dalle_config(qk_norm=True, optimizer="muon", **harness.ROTARY_AND_FACTORED),
    harness.dalle_config(n_embd=64, n_layers=1, beta_1=0.9, **FACTORED),
]


@pytest.mark.parametrize("config", CONFIGS)
def test_parameters_and_state_are_counted_exactly(config):
    variables = harness.trainer(config).variables()
    weights = {name: x for name, x in variables.items() if STATE_MARK not in name}
    assert sizes.weight_shapes(config) == {name: x.shape for name, x in weights.items()}
    assert sizes.parameters(config) == sum(x.size for x in weights.values())
    assert sizes.state_bytes(config) == sum(x.nbytes for x in variables.values())


def test_an_imported_vqgan_is_sized_as_it_is_built():
    shape = {"latent_channels": 3, "code_channels": 5, "norm_groups": 4, "attention": True, "signed": False}
    config = harness.vae_config(vqgan=shape, stack_factor=1, convblocks=[[1, 8, 1], [1, 12]])
    with tf.Graph().as_default():
        model = Vae(mesh := Mesh(harness.job_of(config).plan), config, training=False)
        model.decode(model.encode(mtf.zeros(mesh, image_dims(dimensions.batch(1), Extent(8, 8), 3), tf.int32)))
    built = {variable.name: tuple(variable.shape.to_integer_list) for variable in mesh.graph.all_variables}
    assert sizes.weight_shapes(config) == built


def test_a_layer_that_is_added_in_one_place_is_trained_and_counted(monkeypatch):
    config = harness.dalle_config(n_layers=1)
    plan, feed_forward = harness.job_of(config).plan, TransformerLayers.feed_forward

    def figures():
        return np.array([sizes.parameters(config), model_flops(config), memory.activations(config, plan).inside_blocks])

    def with_another(self, name, wide, x):
        return feed_forward(self, name, wide, self.net.dense(x, self.weight("extra", Dimension("in", 16), self.embed)))

    before = figures()
    monkeypatch.setattr(TransformerLayers, "feed_forward", with_another)
    assert list(figures() - before) == [16 * 16, 6 * 4 * 21 * 16 * 16, 4 * 21 * 16]
    assert harness.train(config, 1)[1]["dalle/extra/optimizer/m"].any()


def test_muons_products_are_counted_and_a_mesh_shares_them_out():
    config = harness.dalle_config(optimizer="muon")
    products = [
        op for op in harness.trainer(config).graph.get_operations() if re.match("orthogonalised.*MatMul", op.name)
    ]
    built = sum(2 * op.outputs[0].shape.num_elements() * op.inputs[0].shape[-1] for op in products)
    assert sizes.muon_cost(config, harness.job_of(config).plan).flops == built > 0
    shared = harness.dalle_config(optimizer="muon", mesh_shape="data:2,model:2")
    assert sizes.muon_cost(shared, harness.job_of(shared).plan).flops == built / 4


def test_factored_tokens_make_a_large_codebook_cost_little_more_than_a_small_one():
    def flops(*keys):
        return model_flops(load_config("dalle_example", ["text_vocab_size=1000", "image_grid=16", *keys]))

    assert flops("image_vocab_size=262144", "factor_tokens=true") < 1.1 * flops("image_vocab_size=512")


def test_a_vae_too_deep_to_describe_is_refused():
    with pytest.raises(UserError, match="convblocks has 1,000,000,000 layers"):
        harness.vae_config(convblocks=[[10**9, 8]])


def test_splitting_the_optimizers_state_cuts_it_over_eightfold_for_coco():
    def beside_the_weights(split):
        sized = ["text_vocab_size=50258", "image_vocab_size=2048", "image_grid=32", f"split_optimizer_state={split}"]
        plan = harness.job_of(config := load_config("dalle_coco", sized)).plan
        return sizes.state_bytes(config, plan) - 4 * sizes.parameters(config, plan)

    assert beside_the_weights("false") > 8 * beside_the_weights("true")


def test_a_mesh_divides_what_its_layout_splits():
    config = harness.dalle_config(mesh_shape="data:2,model:2")
    plan, split = harness.job_of(config).plan, 2 * 12 * 16**2 + 2 * 16 * (256 + 128)
    whole = sizes.parameters(config) - split
    assert sizes.parameters_by_split(config, plan) == {"split over model": split, "whole on every device": whole}
    assert sizes.parameters(config, plan) == whole + split // 2


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("vae", {"train_batch_size": 10**7}),
        ("vae", {"convblocks": [[2, 10**6]]}),
        ("vae", {"convblocks": [[200, 4000]]}),
        ("dalle", {"train_batch_size": 10**7}),
        ("dalle", {"n_embd": 65536}),
    ],
)
def test_what_cannot_fit_is_refused_before_anything_is_built(project, tmp_path, monkeypatch, kind, keys):
    monkeypatch.setattr(capacity, "_machine_bytes", lambda: 32 * memory.GIB)
    message = refusal(*project.command(kind, tmp_path / "run", **keys))
    assert "needs at least" in message and "this machine has 32.0" in message and "These would help" in message
    assert not (tmp_path / "run").exists()


def test_text_logits_that_short_captions_spare_do_not_get_a_job_refused(project, tmp_path, monkeypatch):
    keys = {"text_seq_len": 200, "train_batch_size": 8, "train_steps": 1, "eval_steps": 0, "predict_steps": 0}
    logits_of_every_position = 4 * 8 * 200 * 256  # a byte-level vocabulary has at least that many ids
    monkeypatch.setattr(capacity, "_machine_bytes", lambda: logits_of_every_position)
    run(*project.command("dalle", tmp_path / "run", **keys))
    assert shapes.logged(tmp_path / "run") == [1]


def test_an_estimate_only_warns_and_the_size_is_told_before_step_one(project, tmp_path, monkeypatch):
    command = project.command("vae", tmp_path / "run")
    said = run(*command).err
    weights = sum(x.size for name, x in shapes.variables(tmp_path / "run").items() if name.count("/optimizer/m"))
    assert said.index(f"{weights:,} parameters") < said.index("step 2/") and "may need" not in said
    monkeypatch.setattr(capacity, "_machine_bytes", lambda: 16 * weights)
    assert "may need about" in run(*command, "--set", "train_steps=6", "--set", "train_batch_size=1").err


def test_tpu_run_refuses_it_in_a_dry_run_too(monkeypatch):
    words = ["tpu", "run", "one", "--project", "p", "--zone", "us-east1-d", "--dry-run", "--model", "dalle_12b"]
    assert "each device of a v5litepod-1 has 16.0" in refusal(
        *words, "--accelerator", "v5e-1", "--set", "mesh_shape=null"
    )
    assert "warning" not in run(*words, "--accelerator", "v3-256").err


def test_tpu_run_refuses_a_pretrained_part_that_is_only_on_this_machine(tmp_path):
    words = ["tpu", "run", "one", "--project", "p", "--zone", "us-east1-d", "--dry-run", "--accelerator", "v3-32"]
    run(*(words := [*words, "--model", "vae_coco", "--set", "perceptual_weight=0.03"]))
    assert "Hugging Face name" in refusal(*words, "--set", f"perceptual_model={tmp_path}")
