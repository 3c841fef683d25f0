from pathlib import Path

import pytest

from medosjepa.core.errors import UserError
from medosjepa.core.storage.outputs import UNEDITED, check_outputs, csv_guard, write_editable


def test_a_guard_keeps_other_tables_and_sees_only_its_own_suffix():
    guard = csv_guard("a,b(,c)?", "pairs")
    contents = {
        "ours.csv": "\ufeffa,b\r\n1,2",
        "empty.csv": "",
        "x.txt": "z",
        "theirs.CSV": "a,b,d",
    }
    for name, content in contents.items():
        Path(name).write_text(content, encoding="utf-8")
    *replaceable, theirs = map(Path, contents)
    notes = []
    check_outputs([*replaceable, None, Path("new.csv")], [], notes.append, guard)
    assert len(notes) == 3
    with pytest.raises(UserError, match="holds no pairs"):
        check_outputs([*replaceable, theirs], [], pytest.fail, guard)


def test_an_edited_file_is_refused_early_and_kept_if_it_is_edited_later():
    path = Path("table.md")
    for content in (b"first", b"second"):
        check_outputs([path], [], lambda _: None, UNEDITED)
        write_editable(path, content, pytest.fail)
    path.write_bytes(b"mine")
    with pytest.raises(UserError, match="was edited"):
        check_outputs([path], [], pytest.fail, UNEDITED)
    write_editable(path, b"mine", pytest.fail)
    warnings = []
    write_editable(path, b"third", warnings.append)
    assert path.read_bytes() == b"mine" and len(warnings) == 1
