"""What the tables of PitVis-2023 need before they are read like any other."""

from medosjepa.datasets.episode import CLASS_SEPARATOR, NO_CLASS
from medosjepa.datasets.readers.csv_table import lookup
from medosjepa.datasets.readers.table import Table


def prepare_pitvis(table: Table) -> None:
    """Names the steps and instruments by the maps, and joins the two columns of instruments.

    -1 is outside the patient, and has no label. Instrument 0 is none in view, and -2 no second one.
    """
    steps = lookup(table.path.with_name("map_steps.csv"), "int_step", "str_step")
    tools = lookup(table.path.with_name("map_instruments.csv"), "int_instrument", "str_instrument")
    tools |= {"0": NO_CLASS}

    def named(column: str, names: dict[str, str]) -> list[str]:
        numbers = table.numbers(column) if column in table.columns else [-1] * len(table.rows)
        return [names.get(f"{n:g}") or f"{n:g}" if n >= 0 else "" for n in numbers]

    pairs = zip(named("int_instrument1", tools), named("int_instrument2", tools), strict=True)
    table.columns["int_instrument1"] = [CLASS_SEPARATOR.join(filter(None, pair)) for pair in pairs]
    table.columns["int_step"] = named("int_step", steps)
    for name in ("int_instrument2", "int_video"):  # the file's name gives the video
        table.columns.pop(name, None)
