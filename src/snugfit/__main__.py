"""`python -m snugfit`, which is also how torchrun starts the command line."""

from snugfit.cli.main import app

app(prog_name="snugfit")
