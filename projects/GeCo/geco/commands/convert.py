"""`geco convert`."""

import logging
import os

from geco.checkpoint.authors import convert_authors_checkpoint
from geco.commands.arguments import PathLike, command, parse_path
from geco.utils.io import open_manifest

logger = logging.getLogger(__name__)


@command
def convert(source: PathLike, output: PathLike, *, overwrite: bool = False) -> None:
    """Convert `source`, a checkpoint of the authors' release, to a GeCo checkpoint."""
    source, output = parse_path(source, "The source"), parse_path(output, "--output")
    input_id = os.path.realpath(source)
    with open_manifest(output.parent, "convert", overwrite, output.name) as manifest:
        manifest.check_writable({output: input_id}, [source])
        checkpoint = convert_authors_checkpoint(source)
        manifest.write_files({output: checkpoint.to_bytes()}, input_id)
    class_count, window_size = len(checkpoint.class_names), checkpoint.config["INPUT"]["CROP"]["SIZE"][0]
    logger.info("Wrote %s: %d Cityscapes classes, windows of %d pixels", output, class_count, window_size)
