"""Write the Cython that follows from the declarations. A file that would not change is left alone.

python tools/generate_cython.py build/generated
"""

import sys
from importlib import import_module
from pathlib import Path
from unittest.mock import MagicMock


def main(folder: Path) -> None:
    sys.path.insert(0, str(Path(__file__).parents[1]))
    # The package is imported for its declarations, before its extension modules exist.
    sys.modules["cylos.cpu._compiled"] = sys.modules["cylos.cpu._backend"] = MagicMock()
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in import_module("cylos.cpu._source").generated_files().items():
        path = folder / name
        if not path.exists() or path.read_text() != text:
            path.write_text(text)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
