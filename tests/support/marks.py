"""Tests that are too slow for every run. Each kind has a `make` target."""

import os

import pytest

IS_SOAK = bool(os.environ.get("SOAK"))

launchers = pytest.mark.skipif(not os.environ.get("LAUNCHERS"), reason="make test-launchers runs it")
sharded = pytest.mark.skipif(not os.environ.get("SHARDED"), reason="make test-sharded runs it")
soak = pytest.mark.skipif(not IS_SOAK, reason="make soak runs it")
mount = pytest.mark.skipif(not os.environ.get("MOUNT"), reason="make test-mount runs it")
