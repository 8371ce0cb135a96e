"""Images in a language model's prompt: their files, their tokens, and the tower that encodes them."""
