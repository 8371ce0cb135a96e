"""Writes this example's data: pictures of red and blue dots, with the number of red ones as the answer."""

import random
from pathlib import Path

import datasets
from PIL import Image, ImageDraw

CELL, RADIUS = 32, 11


def row(num_red: int, rng: random.Random) -> dict:
    image = Image.new("RGB", (3 * CELL, 3 * CELL), "white")
    colours = ["red"] * num_red + ["blue"] * rng.randint(1, 3)
    for colour, cell in zip(colours, rng.sample(range(9), len(colours)), strict=True):
        centre = [CELL * place + CELL // 2 + rng.randint(-3, 3) for place in divmod(cell, 3)]
        ImageDraw.Draw(image).circle(centre, RADIUS, colour)
    return {"prompt": "How many red dots are there?", "image": image, "answer": num_red}


if __name__ == "__main__":
    for split, size in (("train", 48), ("test", 32)):
        rng = random.Random(split)
        rows = [row(1 + number % 4, rng) for number in range(size)]
        datasets.Dataset.from_list(rows).to_parquet(Path(__file__).with_name(f"{split}.parquet"))
