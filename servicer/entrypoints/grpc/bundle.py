"""The tokenizer bundle that SMG downloads: a flat ZIP with the same bytes on every machine."""

import fnmatch
import io
import zipfile
from pathlib import Path

from servicer.models.source import TOKENIZER_FILES
from servicer.protocol.errors import PreconditionError

BUNDLED = (
    *TOKENIZER_FILES,
    "*.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
    "video_preprocessor_config.json",
)
# SMG refuses a bundle above either limit.
MAX_ENTRIES = 50
MAX_BYTES = 200 << 20


def build_bundle(folder: Path) -> bytes:
    names = sorted(path.name for path in folder.iterdir() if path.is_file())
    names = [name for name in names if any(fnmatch.fnmatch(name, p) for p in BUNDLED)]
    if not any(fnmatch.filter(names, pattern) for pattern in TOKENIZER_FILES):
        raise PreconditionError("The model has no tokenizer files.")
    size = sum((folder / name).stat().st_size for name in names)
    if len(names) > MAX_ENTRIES or size > MAX_BYTES:
        raise PreconditionError(
            f"The tokenizer has {len(names)} files of {size:,} bytes; a bundle holds at most "
            f"{MAX_ENTRIES} files and {MAX_BYTES:,} bytes."
        )
    buffer = io.BytesIO()
    # Entries are not compressed, because compressed bytes depend on the machine's zlib.
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_STORED) as archive:
        for name in names:
            entry = zipfile.ZipInfo(name, date_time=(1980, 1, 1, 0, 0, 0))
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, (folder / name).read_bytes())
    return buffer.getvalue()
