import os

collect_ignore_glob = [] if os.environ.get("PROJECTS") else ["test_*.py"]  # `make test-projects` sets it.
