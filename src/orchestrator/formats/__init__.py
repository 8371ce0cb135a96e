"""How each model family lays out a conversation and writes a reply. `ChatFormat` is the way in."""
