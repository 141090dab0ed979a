"""Runs ``accelerate launch -m accelerate_nanguard``: ``nanguard run``, for what Accelerate prepares."""

from __future__ import annotations

import argparse

from nanguard._launch import command


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="accelerate launch [its flags] -m accelerate_nanguard",
        usage=command.USAGE,
        description="Run an unedited Accelerate or Trainer script with every optimizer guarded.",
        allow_abbrev=False,
    )
    command.add_arguments(parser)
    command.start(parser, parser.parse_args(), only_accelerate=True)


if __name__ == "__main__":
    main()
