"""The size of a picture or of a grid of tokens. Configs and files spell a square as one number, and others as WxH."""

import re
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

from pydantic import PlainValidator

Spelt = int | str


class Extent(NamedTuple):
    """In the order of an array's axes."""

    height: int
    width: int

    @classmethod
    def of(cls, spelt: Spelt) -> "Extent":
        sides = str(spelt).split("x")
        return cls(int(sides[-1]), int(sides[0]))

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"

    @property
    def is_square(self) -> bool:
        return self.width == self.height

    @property
    def spelt(self) -> Spelt:
        return self.width if self.is_square else str(self)

    @property
    def area(self) -> int:
        return self.height * self.width

    def shrunk(self, factor: int) -> "Extent":
        """Rounded up, as by a strided convolution."""
        return Extent(-(-self.height // factor), -(-self.width // factor))

    def enlarged(self, factor: int) -> "Extent":
        return Extent(self.height * factor, self.width * factor)

    def covers(self, other: "Extent") -> bool:
        return self.height >= other.height and self.width >= other.width

    def is_shaped_like(self, other: "Extent") -> bool:
        return self.height * other.width == self.width * other.height


def _reader(most: int, *, may_be_0: bool) -> Callable[[Any], Spelt]:
    def read(value: Any) -> Spelt:
        text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
        if found := re.fullmatch(r" *([0-9]{1,9}) *(?:[xX×] *([0-9]{1,9}) *)?", text):
            size = Extent(int(found[2] or found[1]), int(found[1]))
            if max(size) <= most and (min(size) or (may_be_0 and not max(size))):
                return size.spelt
        raise ValueError(f"give a side from 1 to {most:,}, such as 64, or a width and a height, such as 64x32")

    return read


def sides_up_to(most: int, *, may_be_0: bool = False) -> PlainValidator:
    return PlainValidator(_reader(most, may_be_0=may_be_0), json_schema_input_type=Spelt)


MAX_IMAGE_SIZE = 4096
Sides = Annotated[Spelt, sides_up_to(MAX_IMAGE_SIZE)]
SidesOr0 = Annotated[Spelt, sides_up_to(MAX_IMAGE_SIZE, may_be_0=True)]
