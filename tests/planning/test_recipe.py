import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mesh_dalle.config.flops import model_flops
from mesh_dalle.config.loading import load_config
from mesh_dalle.config.mesh import choose_mesh
from mesh_dalle.planning import recipe
from mesh_dalle.planning.recipe import DataFacts

TWO_CORES = 120e9  # FLOP/s


@pytest.mark.parametrize(("name", "pictures", "seconds"), [("dalle_demo", 451, 160), ("dalle_small", 1341, 330)])
def test_the_tuned_configs_are_what_it_chooses_for_their_data_and_time(name, pictures, seconds):
    chosen, tuned = recipe.dalle(DataFacts(pictures, 32), TWO_CORES * seconds, 1), load_config(name).flat()
    keys = ["n_embd", "n_layers", "n_heads", "positions", "optimizer", "lr", "caption_noise", "weight_decay"]
    assert {key: chosen[key] for key in keys} == {key: tuned[key] for key in keys}
    assert chosen.get("token_noise", 0) == tuned["token_noise"]


def test_pictures_grow_with_the_arithmetic_but_not_past_their_sources():
    assert [recipe.image_size(50_000, 1000, flops, 1) for flops in (1e13, 5e16, 1e20)] == [32, 128, 256]
    assert [recipe.image_size(50_000, side, 1e20, 1) for side in (8, 28, 75)] == [16, 28, 72]


@given(st.integers(1, 10**8), st.integers(16, 512), st.floats(12, 21), st.sampled_from([1, 2, 3, 8, 64]))
def test_every_choice_is_a_config_that_fits_its_devices_and_spends_the_arithmetic(pictures, size, power, devices):
    data = DataFacts(pictures, size if size <= 128 else size // 16 * 16)
    vae, dalle = (recipe.sized(choose(data, 10**power, devices), data) for choose in (recipe.vae, recipe.dalle))
    assert vae.image_grid == dalle.image_grid
    for config in (vae, dalle):
        assert choose_mesh(config, devices).devices == devices
        assert config.train_steps == min(10**9, max(1, math.floor(10**power / model_flops(config))))
