"""The examples in docs/."""

import re

from tests.minicluster import REPO


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (REPO / "docs" / page).read_text(), re.S)
