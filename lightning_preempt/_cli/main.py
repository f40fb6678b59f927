"""The command line: arguments in, exit status out."""

from typing import Any

import click

from lightning_preempt._errors import ConfigurationError, PreemptError

EXIT_FOUND_A_PROBLEM = 1
EXIT_USAGE = 2
EXIT_STORE = 3


class _Commands(click.Group):
    """A user's mistake, or the store's, gets a message and no traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except PreemptError as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(EXIT_USAGE if isinstance(error, ConfigurationError) else EXIT_STORE)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="lightning-preempt")
def main() -> None:
    """Exact resume for PyTorch Lightning jobs on machines that vanish."""


@main.command()
@click.option("--dirpath", metavar="URL", help="Where to keep the checkpoints. By default, a temporary folder.")
@click.option("--devices", type=click.IntRange(1, 8), default=1, show_default=True, help="CPU ranks under DDP.")
def demo(dirpath: str | None, devices: int) -> None:
    """Kill a training job twice, damage a checkpoint, and compare the result with an undisturbed run's."""
    from lightning_preempt._cli.demo import run_demo

    if not run_demo(dirpath, devices):
        raise SystemExit(EXIT_FOUND_A_PROBLEM)
