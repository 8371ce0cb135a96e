def variety(completion):
    words = completion.lower().split()
    return len(set(words)) / max(1, len(words))
