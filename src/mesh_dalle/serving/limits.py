"""What one server takes. docs/serving.md states these."""

from mesh_dalle.errors import Failure

PICTURES = 64  # in a request, candidates included
WAITING = 512  # pictures in the queue
PROMPT = 2000  # characters, as for a caption
UPLOAD_BYTES, BODY_BYTES = 2**26, 2**20  # of a request that holds pictures, and of any other
SIDE = 2048  # of an enlarged picture
ANSWER_PIXELS = 2**24
CONNECTIONS = 256
FILE_SECONDS, FILE_BYTES = 3600, 2**30  # past either, the oldest temporary files go


class Busy(Failure):
    """The queue is full."""
