"""The page and the pictures of each subject. They are written again unasked, but never over someone else's."""

from bronx_gnn.errors import BadInput
from bronx_gnn.storage.location import Location

THEORY_PICTURES = ("energy", "jacobians", "rewiring", "logit-normal")
THEORY_START = "## Theorem 1: rings that Weisfeiler-Lehman cannot tell apart"
TABLE_START = "Test nodes, mean and standard deviation over"


def check_free(folder: Location, subject: str) -> None:
    """The page is written first, so pictures beside ours are ours."""
    start, pictures = (THEORY_START, THEORY_PICTURES) if subject == "theory" else (TABLE_START, (subject,))
    page = folder / f"{subject}.md"
    if page.exists() and not page.is_dir() and page.read_bytes().startswith(start.encode()):
        return
    for file in (page, *(folder / f"{name}.png" for name in pictures)):
        if file.exists():
            raise BadInput(f"{file} exists, and bronx did not write it. Choose another --out.")
