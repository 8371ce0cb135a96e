"""From episodes to rewards: calling reward functions, the built-in ones, and what an evaluation makes of them."""
