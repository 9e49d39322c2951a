"""`accelerate launch ncd/train.py --data PACK --out RUN`: the same as `ncd train`."""

from ncd.cli.train import run_train_command

if __name__ == "__main__":
    run_train_command()
