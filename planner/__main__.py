"""`python -m planner` is the `meshplan` command."""

from planner.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
