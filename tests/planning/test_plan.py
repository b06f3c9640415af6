import json
import sys

import pytest
from shapes import refusal, run

from mesh_dalle.config import bundle
from mesh_dalle.config.accelerators import parse_accelerator
from mesh_dalle.config.loading import load_config
from mesh_dalle.config.mesh import choose_mesh
from mesh_dalle.planning import assumptions, measures

needs_a_compiler = pytest.mark.skipif(sys.version_info < (3, 12), reason="JAX needs Python 3.12")
GUMBEL = ["quantizer=gumbel", "num_tokens=512"]
WHOLE_WEIGHTS = ["split_weights=false", "mesh_shape=data:8,model:32", "tokens_per_mb_per_replica=5120"]
SMALL = ["n_layers=1", "text_vocab_size=1024", "train_batch_size=256"]


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(measures, "has_libtpu", lambda: False)


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setattr(measures, "_local_flops", lambda *_: None)


def plan_of(model, accelerator, *settings, flags=()):
    words = [word for setting in settings for word in ("--set", setting)]
    return json.loads(run("plan", "--model", model, "--accelerator", accelerator, "--json", *words, *flags).out)


@needs_a_compiler
def test_dalle_coco_on_a_v3_32_by_the_compilers_count():
    report = plan_of("dalle_coco", "v3-32", flags=["--price", 32])
    assert report["fits"] and report["compiler"] == "local" and "compiled_flops" not in report["estimates"]
    assert report["model_flops"] < report["compiled_flops"] <= 6.3e12
    assert report["min_step_seconds"] == pytest.approx(report["compiled_flops"] / 61.5e12)
    assert report["min_cost"] == pytest.approx(32 * 100_000 * report["min_step_seconds"] / 3600)


# What the TPU compiler, libtpu 0.0.42.1, gave for these configs.
@pytest.mark.parametrize(
    ("model", "accelerator", "gib"),
    [
        ("vae_coco", "v3-32", 0.5),
        ("dalle_coco", "v3-32", 5.5),
        ("vae_paper", "v3-128", 5.9),
        ("dalle_12b", "v3-256", 11.6),
    ],
)
def test_the_memory_estimate_is_near_the_tpu_compilers_and_the_bound_is_below_it(no_compiler, model, accelerator, gib):
    report = plan_of(model, accelerator, *WHOLE_WEIGHTS * (model == "dalle_12b"))
    assert report["memory_bytes"] == pytest.approx(gib * 2**30, rel=0.35) and "memory_bytes" in report["estimates"]
    assert report["state_bytes"] < report["min_memory_bytes"] < gib * 2**30 and report["fits"]


@needs_a_compiler
@pytest.mark.parametrize(
    ("model", "settings", "least", "most"),
    [
        (
            "dalle_demo",
            [
                *SMALL,
                "optimizer=adam",
                "n_embd=512",
                "image_grid=16",
                "image_vocab_size=512",
                "mesh_shape=data:4,model:2",
            ],
            1,
            1.1,
        ),
        (
            "dalle_demo",
            [*SMALL, "optimizer=adam", "n_embd=512", "attention=row", "tokens_per_mb_per_replica=200"],
            1,
            1.1,
        ),
        # The compiler leaves out a convolution's padding, and the gradient of the pixels.
        ("vae_coco", ["mesh_shape=null", "optimizer=adam", "convblocks=[[2,128],[2,256]]"], 0.93, 1.05),
        ("vae_paper", ["mesh_shape=null", "convblocks=[[2,256,1],[2,512]]", "num_tokens=512"], 0.93, 1.05),
    ],
)
def test_useful_flops_agree_with_the_compilers_count(model, settings, least, most):
    report = plan_of(model, "v3-8", *settings)
    assert least < report["compiled_flops"] / report["model_flops"] < most


@pytest.mark.parametrize(
    ("name", "devices", "topology"),
    [
        *[("v2-8", 8, "v2:2x2"), ("v3-256", 256, "v3:8x16"), ("v4-64", 32, "v4:2x4x4"), ("v5litepod-1", 1, "v5e:2x2")],
        *[("v5p-384", 192, "v5p:4x4x12"), ("v6e-8", 8, "v6e:2x4"), ("TPU7x-8", 8, "tpu7x:2x2x1")],
        *[("a100-8", 8, None), ("a100-80gb-2", 2, None), ("h100-8", 8, None)],
        *[("T4-2", 2, None), ("p100-1", 1, None), ("l4-1", 1, None), ("rtx4090-1", 1, None)],
    ],
)
def test_every_kind_of_accelerator_is_planned(no_compiler, name, devices, topology):
    report = plan_of("vae_demo", name, "train_batch_size=768")
    assert report["devices"] == devices and report["fits"] and report["min_step_seconds"] > 0
    assert topology in (None, parse_accelerator(name).topology)


def test_what_does_not_fit_is_told_what_would_help_and_the_advice_works(no_compiler):
    settings = ["train_batch_size=4096", "mesh_shape=null"]
    report = plan_of("vae_coco", "v5e-1", *settings)
    assert not report["fits"] and "fits" not in report["estimates"] and report["min_step_seconds"] is None
    words = report["advice"][0].split()
    helped = plan_of("vae_coco", "v5e-1", *settings, *(words[i + 1] for i, word in enumerate(words) if word == "--set"))
    assert helped["fits"] and helped["microbatches"] > 1
    flags = ["--set=mesh_shape=data:32,model:4", "--set=split_weights=false"]
    text = run("plan", "--model", "dalle_12b", "--accelerator", "v3-128", *flags).out
    assert "NO" in text and "model:8" in text and "split_weights=true" in text and "(estimate)" in text


def test_fit_gives_flags_that_fit_and_spends_nothing_that_it_need_not(no_compiler):
    roomy = plan_of("dalle_coco", "v6e-8", "recompute_grad=true", flags=["--fit"])
    assert roomy["settings"] == ["--set", "mesh_shape=data:8", "--set", "recompute_grad=false"]
    tight = plan_of("dalle_12b", "v6e-256", flags=["--fit"])
    again = plan_of("dalle_12b", "v6e-256", flags=tight["settings"])
    assert tight["fits"] and again == tight | {"settings": None} and "model:" in tight["mesh_shape"]
    assert "Nothing fits" in run("plan", "--model", "dalle_12b", "--accelerator", "v5e-1", "--fit").out


def test_dalle_12b_on_a_v6e_256_spends_under_six_tenths_of_its_useful_time_on_sending(no_compiler):
    def share(report):
        return report["communication_seconds"] / (report["model_flops"] / 918e12)

    fitted = plan_of("dalle_12b", "v6e-256", *WHOLE_WEIGHTS, "eval_batch_size=32", flags=["--fit"])
    assert fitted["fits"] and share(fitted) <= 0.6 and "split_weights=true" in fitted["settings"]
    whole = plan_of("dalle_12b", "v6e-256", *WHOLE_WEIGHTS, "mesh_shape=data:16,model:16", "recompute_grad=false")
    assert share(whole) == pytest.approx(3.7, abs=0.1) and whole["min_step_seconds"] == whole["communication_seconds"]


def test_short_captions_spare_the_text_logits(no_compiler):
    full, short = (plan_of("dalle_coco", "v3-32", flags=flags) for flags in ([], ["--longest-caption", 16]))
    assert full["model_flops"] - short["model_flops"] == pytest.approx(6 * 4 * 240 * 1024 * 50_258, rel=0.01)


def test_fit_keeps_a_split_model_within_one_host_of_gpus_if_it_can(no_compiler):
    wide = ["n_layers=8", "n_embd=8192", "train_batch_size=32", "mesh_shape=null"]
    report = plan_of("dalle_12b", "a100-64", *wide, flags=["--fit"])
    assert report["fits"] and report["mesh_shape"] == "data:8,model:8"


def test_neither_fit_nor_the_advice_changes_a_vaes_loss_to_save_memory(no_compiler):
    settings = ["train_batch_size=4096", "mesh_shape=null"]
    fitted = plan_of("vae_coco", "v5e-1", *settings, flags=["--fit"])
    advice = plan_of("vae_coco", "v5e-1", *settings)["advice"]
    assert fitted["fits"] and fitted["microbatches"] > 1 and "tokens_per_mb_per_replica" in advice[0]
    assert "usage_weight" not in " ".join(fitted["settings"] + advice)


@needs_a_compiler
def test_the_pass_that_finds_a_vaes_code_usage_is_counted_but_not_as_useful(monkeypatch):
    monkeypatch.setattr("mesh_dalle.engines.xla.cost_analysis.count_flops", lambda job: 1e9)
    cut = "tokens_per_mb_per_replica=64"
    whole, parts, no_usage = (
        plan_of("vae_demo", "v5e-4", *GUMBEL, *keys) for keys in ([], [cut], [cut, "usage_weight=0"])
    )
    encoder = 8 * 8 * 96 * (48 + 9 * 96 + 96 + 512)  # cells, channels, and the other side of each convolution
    assert parts["compiled_flops"] == 1e9 + 2 * 8 * encoder and parts["model_flops"] == whole["model_flops"]
    assert whole["compiled_flops"] == no_usage["compiled_flops"] == 1e9


@needs_a_compiler
def test_a_compilers_account_takes_the_place_of_the_estimates(monkeypatch):
    """CPU devices stand in for libtpu's. `make test-libtpu` has the real thing."""
    import jax

    from mesh_dalle.engines.xla import cost_analysis

    monkeypatch.setattr(measures, "has_libtpu", lambda: True)
    monkeypatch.setattr(cost_analysis, "tpu_devices", lambda accelerator: jax.devices()[: accelerator.devices])
    whole, parts = (plan_of("dalle_demo", "v5e-4", *SMALL, f"tokens_per_mb_per_replica={n}") for n in ("null", 1280))
    assert whole["estimates"] == [] and parts["estimates"] == ["bytes_moved"] and parts["microbatches"] == 4
    assert whole["min_memory_bytes"] < whole["memory_bytes"] and parts["min_memory_bytes"] < parts["memory_bytes"]
    assert parts["memory_bytes"] < whole["memory_bytes"]
    assert parts["compiled_flops"] == pytest.approx(whole["compiled_flops"], rel=0.1)


def test_mistakes_are_refused_before_anything_is_compiled():
    assert "Unknown accelerator" in refusal("plan", "--model", "vae_demo", "--accelerator", "a100")
    assert "There is no v3-24" in refusal("plan", "--model", "vae_demo", "--accelerator", "v3-24")
    assert "takes 32 devices" in refusal("plan", "--model", "dalle_coco", "--accelerator", "v3-8")
    assert "train_batch_size is 32" in refusal("plan", "--model", "vae_demo", "--accelerator", "v3-64")
    assert "multiple of 64" in refusal("plan", "--model", "vae_demo", "--accelerator", "v3-64", "--fit")
    assert "--price" in refusal("plan", "--model", "vae_demo", "--accelerator", "v3-8", "--price", "nan")


@pytest.mark.parametrize("file", sorted(bundle.CONFIGS.glob("*.json")), ids=lambda file: file.stem)
def test_every_shipped_config_can_be_sized_from_itself(file):
    config, _ = assumptions.completed(load_config(file.stem))
    assert config.image_grid > 0 and not choose_mesh(config, None).warnings
