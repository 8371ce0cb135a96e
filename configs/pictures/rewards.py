COLOURS, SHAPES = ["red", "green", "blue", "yellow"], ["circle", "square", "triangle"]


def named(completion: str, colour: str, shape: str) -> float:
    """Half for naming the colour and no other, and half for the shape. Guessing blindly earns 0.29."""
    found = [[word for word in words if word in completion.lower()] for words in (COLOURS, SHAPES)]
    return ((found[0] == [colour]) + (found[1] == [shape])) / 2
