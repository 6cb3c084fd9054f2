"""`python -m envherd`."""

from envherd._cli import main

if __name__ == "__main__":
    main()
