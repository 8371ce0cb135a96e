"""Marks for single cases of a test."""

import pytest

exhaustive = [pytest.mark.slow, pytest.mark.exhaustive]
