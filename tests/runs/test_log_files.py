import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mesh_dalle.runs import log_files


def line(step):
    return json.dumps({"step": step, "loss": 1 / 3}).encode() + b"\n"


class Counting(io.BytesIO):
    def __init__(self, content):
        super().__init__(content)
        self.earliest = len(content)

    def seek(self, *where):
        self.earliest = min(self.earliest, super().seek(*where))
        return self.tell()


@given(st.lists(st.integers(1, 9) | st.binary(max_size=9), max_size=20), st.integers(0, 60), st.binary(max_size=5))
def test_trimming_keeps_exactly_the_sound_lines_up_to_the_step(pieces, last_step, torn):
    content, steps = b"", [0]
    for piece in pieces:
        if isinstance(piece, int):
            steps.append(steps[-1] + piece)
        content += line(steps[-1]) if isinstance(piece, int) else piece + b"\n"
    file, kept = io.BytesIO(content + torn), [step for step in steps if step <= last_step]
    assert log_files.trim(file, last_step) == kept[-1]
    assert file.getvalue() == b"".join(map(line, kept[1:]))


@pytest.mark.parametrize("lines", [30_000, 300_000])
def test_resuming_reads_only_the_end_of_a_log(lines):
    content = b"".join(map(line, range(1, lines + 1)))
    file = Counting(content + line(lines + 1))
    assert log_files.trim(file, lines) == lines and file.getvalue() == content
    assert len(content) - file.earliest <= 2**20


def test_a_resume_from_far_back_finds_its_step():
    file = io.BytesIO(b"".join(map(line, range(1, 60_000))))
    assert log_files.trim(file, 2) == 2 and file.getvalue() == line(1) + line(2)
