"""The `math` reward: finding a reply's final answer, and comparing it with the right one."""
