"""Pack RAVEN problems: `python tools/pack_raven.py SOURCE... --out PACK`."""

from ncd.cli.data import run_pack_command

if __name__ == "__main__":
    run_pack_command(default_map={"family": "raven"})
