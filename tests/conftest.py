import os
import signal

import pytest
from hypothesis import settings

# Nothing in a test may ask a cloud metadata server or a model hub for anything.
os.environ.update(NO_GCE_CHECK="true", TPU_SKIP_MDS_QUERY="1", HF_HUB_OFFLINE="1")

# A shell starts background jobs with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    """A dataset of coloured shapes, with a VAE and a transformer trained on it. Tests leave it as it is."""
    import shapes

    return shapes.train_project(tmp_path_factory.mktemp("shapes"))
