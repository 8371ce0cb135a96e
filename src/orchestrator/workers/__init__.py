"""The processes that run users' rewards, tools and environment classes."""
