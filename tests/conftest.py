import os

from hypothesis import settings

# Tests share few cores with child processes; spinning thread pools would starve each other.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
