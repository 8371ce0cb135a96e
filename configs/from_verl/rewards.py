import re


def compute_score(data_source: str, solution_str: str, ground_truth: str, extra_info: dict | None = None) -> dict:
    """`score` is the reward, and `has_number` is logged. The reply must be a sentence that ends with the answer."""
    last = re.search(r"(-?\d+)\.\s*$", solution_str)
    return {"score": float(bool(last) and last[1] == ground_truth), "has_number": bool(last)}
