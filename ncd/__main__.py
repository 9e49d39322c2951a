"""`python -m ncd`, so that any command can run under `accelerate launch -m ncd`."""

from ncd.cli import main

main(prog_name="ncd")
