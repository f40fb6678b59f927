import os

collect_ignore_glob = [] if os.environ.get("CLUSTERS") else ["test_*.py"]  # `make test-clusters` sets it.
