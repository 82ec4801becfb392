"""A command's help, with its many shared flags under headings."""

from typing import Any

from typer.core import TyperCommand


class Command(TyperCommand):
    """`flags.grouped` leaves each shared flag's heading on the command's function."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*(p.metavar or "" for p in self.get_params(ctx) if p.param_type_name == "argument"), "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        headings = getattr(self.callback, "headings", {})
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                if parameter.param_type_name == "argument":
                    sections["Arguments"].append((parameter.metavar or record[0], record[1]))
                else:
                    sections.setdefault(headings.get(parameter.name, "Options"), []).append(record)
        for heading, records in sections.items():
            if records:
                with formatter.section(heading):
                    formatter.write_dl(records, col_max=26)
