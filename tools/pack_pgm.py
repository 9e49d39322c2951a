"""Pack PGM problems: `python tools/pack_pgm.py SOURCE... --out PACK`."""

from ncd.cli.data import pack

if __name__ == "__main__":
    pack(default_map={"family": "pgm"})
