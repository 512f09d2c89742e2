#!/usr/bin/env python
"""Draw GeCo's predictions with Detectron2's Visualizer. Takes the flags of Mask2Former's demo."""

import argparse
from functools import partial

from geco.cli import IMPORT_OPTION
from geco.command import run_command


def main(args: argparse.Namespace) -> None:
    # Imported here, where `run_command` reports a missing Detectron2.
    from geco.checkpoint import extract_test_overrides
    from geco.commands.visualize import visualize
    from geco.config import load_config, parse_key_value_pairs
    from geco.utils.registry import import_modules

    import_modules(args.modules)
    pairs = parse_key_value_pairs(args.opts)
    cfg = load_config(args.config_file, pairs)
    overrides = extract_test_overrides(cfg, pairs)
    visualize(cfg.MODEL.WEIGHTS, args.input or [args.video_input], args.output, args.overwrite, overrides)


def get_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config-file", required=True, metavar="FILE", help="the checkpoint's config")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--input", nargs="+", help="images, directories or patterns such as 'street/*.jpg'")
    source.add_argument("--video-input", help="a video file")
    parser.add_argument("--output", required=True, help="a directory or, for one input, a file")
    parser.add_argument("--import", **IMPORT_OPTION)
    parser.add_argument("--overwrite", action="store_true", help="replace conflicting output files")
    parser.add_argument("--confidence-threshold", type=float, help="no effect: every pixel gets a class")
    parser.add_argument(
        "--opts", nargs=argparse.REMAINDER, default=[], help="KEY VALUE pairs, with MODEL.WEIGHTS; comes last"
    )
    return parser


if __name__ == "__main__":
    run_command(partial(main, get_parser().parse_args()))
