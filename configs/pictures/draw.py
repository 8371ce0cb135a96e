"""Writes this example's data: pictures of one shape each, with its colour and its name."""

import random
from itertools import cycle, islice, product
from pathlib import Path

import datasets
from PIL import Image, ImageDraw
from rewards import COLOURS, SHAPES

SIZE = 96


def row(colour: str, shape: str, rng: random.Random) -> dict:
    image, radius = Image.new("RGB", (SIZE, SIZE), "white"), rng.randint(18, 36)
    centre = [rng.randint(radius, SIZE - radius) for _ in range(2)]
    num_sides = {"circle": 90, "square": 4, "triangle": 3}[shape]
    ImageDraw.Draw(image).regular_polygon((*centre, radius), num_sides, fill=colour)
    return {"prompt": "What color and shape is the object?", "image": image, "colour": colour, "shape": shape}


if __name__ == "__main__":
    for split, size in (("train", 24), ("test", 24)):
        rng = random.Random(split)
        rows = [row(*each, rng) for each in islice(cycle(product(COLOURS, SHAPES)), size)]
        datasets.Dataset.from_list(rows).to_parquet(Path(__file__).with_name(f"{split}.parquet"))
