"""The command line."""


def main() -> None:
    """Run the `envherd` command."""
    try:
        from envherd._cli.app import app  # not at the top: workers import this package too, and have no use for Typer
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    app(prog_name="envherd")
