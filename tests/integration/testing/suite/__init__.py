"""A project's own tests, which `test_test_environment.py` runs in other processes."""
