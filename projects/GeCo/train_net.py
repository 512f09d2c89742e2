#!/usr/bin/env python
"""Train or evaluate GeCo with Detectron2's flags. Also runs under `torchrun`."""

import geco
from geco.cli import IMPORT_OPTION
from geco.command import run_command


def main() -> None:
    # Imported here, where `run_command` reports a missing Detectron2.
    from detectron2.engine import default_argument_parser

    from geco.checkpoint import extract_test_overrides
    from geco.config import parse_key_value_pairs
    from geco.engine.launch import ProcessLayout
    from geco.utils.registry import import_modules

    parser = default_argument_parser()
    parser.add_argument("--import", **IMPORT_OPTION)
    parser.add_argument("--overwrite", action="store_true", help="replace existing output files")
    parser.set_defaults(dist_url="auto")
    args = parser.parse_args()
    import_modules(args.modules)
    config, overrides = args.config_file or None, parse_key_value_pairs(args.opts)
    layout = ProcessLayout(args.num_gpus, args.num_machines, args.machine_rank, args.dist_url)
    if not args.eval_only:
        geco.train(config, resume=args.resume, overwrite=args.overwrite, num_gpus=layout, overrides=overrides)
        return
    cfg = geco.load_config(args.config_file, overrides)
    settings = extract_test_overrides(cfg, overrides)
    geco.evaluate(
        cfg.MODEL.WEIGHTS,
        cfg.DATASETS.TEST,
        cfg.OUTPUT_DIR,
        overwrite=args.overwrite,
        num_gpus=layout,
        overrides=settings,
    )


if __name__ == "__main__":
    run_command(main)
