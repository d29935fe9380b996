"""Build the texts that `compare.py` reads, on Debian. It needs `mandoc`, and downloads manual pages
with `apt-get`.

Each of four kinds comes twice. The figures are from FOLDER/report. Settings are chosen on
FOLDER/choice, which has other articles, other software, another programming language and other
human languages.

FOLDER/mixed has the parts of the reference calibration. None of them is a scored text, and it has
neither technical prose nor German.
"""

import argparse
import gzip
import re
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

_MOST_FILES = 60
_TUTORIAL_LANGUAGES = ("it", "ja", "pl", "pt", "ru", "tr", "zh_cn")


def spread(paths: Iterable[Path]) -> list[Path]:
    files = sorted(path for path in paths if not path.is_symlink())
    return files[:: -(-len(files) // _MOST_FILES)]


def sources(paths: Iterable[Path]) -> str:
    return "\n".join(path.read_text(encoding="utf-8") for path in spread(paths))


@contextmanager
def unpacked(package: str) -> Iterator[Path]:
    """A folder with the files of that Debian package."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            ["apt-get", "download", package], cwd=folder, check=True, capture_output=True
        )
        subprocess.run(["dpkg-deb", "--extract", *Path(folder).glob("*.deb"), folder], check=True)
        yield Path(folder)


def tutorials() -> str:
    """Vim's, in seven languages."""
    with unpacked("vim-runtime") as folder:
        names = (f"tutor.{language}.utf-8" for language in _TUTORIAL_LANGUAGES)
        return sources(next(folder.rglob(name)) for name in names)


def manual_pages(package: str) -> str:
    """The paragraphs of section 7, the overviews.

    Short lines are mostly names and examples, and are left out.
    """
    with unpacked(package) as folder:
        pages = [gzip.decompress(path.read_bytes()) for path in spread(folder.rglob("man7/*.gz"))]
    command = ["mandoc", "-Tutf8", "-Owidth=1000"]
    text = b"".join(
        subprocess.run(command, input=page, capture_output=True, check=False).stdout
        for page in pages
    )
    lines = (" ".join(line.split()) for line in re.sub(".\b", "", text.decode()).splitlines())
    # Each page repeats the licence.
    return "\n".join(dict.fromkeys(line for line in lines if len(line) > 120))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", type=Path, help="WikiText's articles to calibrate on")
    parser.add_argument("evaluation", type=Path, help="its other articles")
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    sets = {
        "report": {
            "wikitext": args.evaluation.read_text(encoding="utf-8"),
            "technical": " ".join(topics.values()),
            "code": sources(Path(sysconfig.get_path("stdlib")).glob("*.py")),
            "foreign": manual_pages("manpages-de"),
        },
        "choice": {
            "wikitext": args.calibration.read_text(encoding="utf-8"),
            "technical": manual_pages("manpages"),
            "code": sources(Path("/usr/include/c++").glob("*/bits/*.tcc")),
            "foreign": manual_pages("manpages-fr") + manual_pages("manpages-es"),
        },
        "mixed": {
            "wikitext": args.calibration.read_text(encoding="utf-8"),
            "python": sources(Path(np.__file__).parent.glob("lib/*.py")),
            "licence": sources([Path("/usr/share/common-licenses/GPL-3")]),
            "tutorial": tutorials(),
        },
    }
    for name, texts in sets.items():
        (args.folder / name).mkdir(parents=True, exist_ok=True)
        for kind, text in texts.items():
            (args.folder / name / f"{kind}.txt").write_text(text, encoding="utf-8")
    shutil.copyfile(args.calibration, args.folder / "calibration.txt")


if __name__ == "__main__":
    main()
