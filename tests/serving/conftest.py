import io
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mesh_dalle.engines.choice import open_engine
from mesh_dalle.serving import server
from mesh_dalle.serving.studio import Studio

FIXTURES = Path(__file__).parents[1] / "fixtures"


class Serving:
    PLAIN, STICKERS = str(FIXTURES / "format-1" / "export"), str(FIXTURES / "format-3" / "export")

    @staticmethod
    @contextmanager
    def of(*models, key=""):
        studio = Studio(open_engine("estimator"), {})
        for name in models:
            studio.add(str(name))
        with server.listen("127.0.0.1", 0) as listener, closing(server.Server(studio, listener, key)) as running:
            running.studio = studio
            yield running

    @staticmethod
    def pixels(file):
        return np.asarray(Image.open(io.BytesIO(file)))


@pytest.fixture(scope="session")
def serving():
    return Serving


@pytest.fixture(scope="session")
def served():
    with Serving.of(Serving.PLAIN, Serving.STICKERS) as running:
        yield running
