import os

from hypothesis import settings

# Nothing in a test may ask a cloud metadata server or a model hub for anything.
os.environ.update(NO_GCE_CHECK="true", TPU_SKIP_MDS_QUERY="1", HF_HUB_OFFLINE="1")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
