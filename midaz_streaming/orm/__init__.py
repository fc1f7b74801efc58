"""Every patch of Django, and every use of a name that Django does not document.

`patches` lists the patches and verifies them at start-up. `writes` routes the ORM's writes to a
listener, as the objects of `saves`, `updates`, `inserts` and `deletes`. `transactions` adds the
before-commit hook that Django lacks. `python -m tests.lint_private_api` keeps undocumented names
out of the other packages.
"""
