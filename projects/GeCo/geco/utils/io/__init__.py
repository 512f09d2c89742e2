"""File I/O: atomic writes, locks, output manifests and text formats."""

from geco.utils.io.atomic import (
    backup_file,
    format_os_error,
    make_directory,
    require_writable,
    write_atomically,
)
from geco.utils.io.lock import lock_directory
from geco.utils.io.manifest import InputId, OutputManifest, compute_file_digest, has_manifest, open_manifest
from geco.utils.io.text import format_csv, read_json, read_lines
