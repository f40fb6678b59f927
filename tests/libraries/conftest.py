import os

collect_ignore_glob = [] if os.environ.get("LIBRARIES") else ["test_*.py"]  # `make test-libraries` sets it.
