"""Run `ncd profile` as a script: `accelerate launch tools/profile_throughput.py --data PACK`."""

from ncd.cli.studies import run_profile_command

if __name__ == "__main__":
    run_profile_command()
