import json
import subprocess
import sys

import pytest

from mesh_dalle.cli.main import COMMANDS
from mesh_dalle.config import bundle
from mesh_dalle.config.loading import fit_to_vae, load_config, replace, vae_config_of
from mesh_dalle.config.mesh import choose_mesh
from mesh_dalle.config.schema import DalleConfig
from mesh_dalle.errors import UserError


@pytest.mark.parametrize(
    ("model", "settings", "said"),
    [
        ("dalle_demo", "n_layer=2", "n_layer: unknown key. Did you mean n_layers?"),
        ("vae_demo", "dataset.imagesize=2", "Did you mean dataset.image_size?"),
        ("dalle_demo", "lr=fast", 'lr: Input should be a valid number, not "fast"'),
        ("dalle_demo", "bf_16=1", "bf_16: Input should be a valid boolean"),
        ("dalle_demo", "train_steps=1.5", "train_steps"),
        ("dalle_demo", "lr=NaN", "lr"),
        ("dalle_demo", "n_heads=3", "must be a multiple of n_heads"),
        ("dalle_demo", "attention=diagonal", "attention"),
        ("dalle_demo", "crops_per_image=2", "random_crop"),
        ("dalle_demo", "text_seq_len=99999", "the limit is 32,768"),
        ("vae_demo", "dataset.image_size=30", "Use a multiple of 4"),
        ("vae_demo", "num_tokens=1001", "such as 1000 or 1024"),
        ("vae_demo", "kl_weight=1", "fsq has none"),
        ("dalle_demo", "split_optimizer_state=true optimizer=adafactor", "is for Adam"),
        ("dalle_demo", "mesh_shape=data:3", "train_batch_size is 32"),
        ("dalle_demo", "mesh_shape=model:8", "n_heads is 4"),
        ("dalle_demo", "mesh_shape=data=2", "mesh_shape"),
        ("dalle_demo", "layout=batch:data", "no dimension 'batch'"),
        ("dalle_demo", "mesh_shape=x:2 layout=batch_dim:x,heads:x", "need separate axes"),
        ("dalle_demo", "lr", "KEY=VALUE"),
        ("no_such_config", "lr=1", "dalle_demo"),
    ],
)
def test_a_mistake_is_refused_by_key(model, settings, said):
    with pytest.raises(UserError) as refused:
        load_config(model, settings.split())
    assert said in str(refused.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_is_the_same_config(tmp_path, encoding):
    (tmp_path / "a.json").write_text((bundle.CONFIGS / "vae_demo.json").read_text(), encoding, newline="\r\n")
    assert load_config(str(tmp_path / "a.json")) == load_config("vae_demo")


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b'{\n"lr": 1,\n}', "line 3"),
        (b'{"lr": 1, "lr": 2}', "lr is given twice"),
        (b'{"a": "caf\xe9"}', "UTF-8"),
        (b"[]", "object"),
    ],
)
def test_a_broken_file_is_explained(tmp_path, content, said):
    (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(UserError, match=said):
        load_config(str(tmp_path / "a.json"))


def test_keys_from_other_trainers_configs_are_understood(tmp_path, capsys):
    keys = json.loads((bundle.CONFIGS / "vae_demo.json").read_text()) | {
        "use_bf16": True,
        "input_channels": 1,
        "dim": 512,
    }
    (tmp_path / "a.json").write_text(json.dumps(keys))
    config = load_config(str(tmp_path / "a.json"), ["train_steps=1e5", "convblocks=[[2,8]]"])
    assert (config.bf_16, config.n_channels, config.train_steps, config.convblocks) == (True, 1, 100_000, [[2, 8, 2]])
    load_config(str(tmp_path / "a.json"))
    assert capsys.readouterr().err.count("ignoring dim") == 1


def test_the_papers_attention_pattern():
    kinds = load_config("dalle_12b").attention_kinds
    assert kinds[:6] == ["row", "column", "row", "row", "row", "column"] and kinds[-3:] == ["column", "row", "conv"]


def test_a_mesh_is_chosen_for_the_devices_and_waste_is_counted():
    assert choose_mesh(load_config("dalle_coco", ["mesh_shape=null"]), 32).shape == "data:32"
    assert choose_mesh(load_config("dalle_coco", ["mesh_shape=null"]), 256).shape == "data:128,model:2"
    assert choose_mesh(load_config("dalle_12b", ["mesh_shape=null"]), 256).shape == "data:256"
    assert (
        choose_mesh(load_config("dalle_12b", ["mesh_shape=null", "split_weights=false"]), 256).shape
        == "data:8,model:32"
    )
    wasteful = load_config("dalle_coco", ["mesh_shape=data:16,model:2", "layout=batch_dim:data"])
    assert "16 of 32 devices are wasted" in choose_mesh(wasteful, 32).warnings[0]


@pytest.mark.parametrize("file", sorted(bundle.CONFIGS.glob("*.json")), ids=lambda file: file.stem)
def test_every_shipped_config_fits_its_vae_and_its_mesh(file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = load_config(file.stem)
    vae = vae_config_of(config) if isinstance(config, DalleConfig) else config
    vae = replace(vae, {"dataset.image_size": vae.dataset.image_size or 64})  # otherwise it is the dataset's
    config = fit_to_vae(config, vae) if isinstance(config, DalleConfig) else vae
    assert config.image_grid > 0 and config.description and not choose_mesh(config, None).warnings


@pytest.mark.parametrize(("codes", "parts"), [(2**17, [2**17]), (2**18, [512, 512])])
def test_only_a_codebook_that_no_earlier_config_could_have_is_factored_unasked(codes, parts):
    vae = load_config("vae_demo", [f"num_tokens={codes}"])
    assert fit_to_vae(load_config("dalle_example"), vae).token_parts == parts


def test_help_and_config_errors_do_without_tensorflow():
    script = f"""
import contextlib, sys
from mesh_dalle.cli.main import main
for command in {list(COMMANDS)}:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
assert main(["train-dalle", "--model", "dalle_demo", "--set", "n_layer=2"]) == 2
assert main(["train-vae", "--model", "dalle_demo"]) == 2
assert "tensorflow" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("usage:") == len(COMMANDS), done.stderr
