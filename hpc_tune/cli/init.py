import shlex
from pathlib import Path

import click


@click.command("init")
@click.argument("folder", metavar="[DIR]", default=".", type=click.Path(path_type=Path))
def command(folder: Path) -> None:
    """Write a working example, and where Slurm answers, a profile for this cluster."""
    from hpc_tune.runs.example import write_example

    names = write_example(folder)
    for name in names:
        click.echo(f"wrote {folder / name}")
    launch = f"hpc-tune launch {shlex.quote(str(folder / 'experiment.yaml'))}"
    click.echo(f"\nrun it here:   {launch}")
    if "profile.yaml" in names:
        click.echo(f"or on Slurm:   {launch} --profile {shlex.quote(str(folder / 'profile.yaml'))}")
