"""The command line."""


def main() -> None:
    """Run the `envherd` command."""
    # Workers import this package too, and have no use for Typer.
    from envherd._cli.app import app

    app(prog_name="envherd")
