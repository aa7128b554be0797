"""Render a table as a LaTeX float."""

from rayprh.report.formatting import escape_latex
from rayprh.report.items import Table

_MAX_UNWRAPPED_LENGTH = 45  # In characters. A column with a longer line wraps.


def _render_cell(text: str, is_wrapped: bool) -> str:
    lines = [escape_latex(line) for line in text.split("\n")]
    if is_wrapped or len(lines) == 1:
        return r"\newline ".join(filter(None, lines))
    return r"\begin{tabular}[t]{@{}l@{}}" + r"\\".join(lines) + r"\end{tabular}"


def render_latex(table: Table) -> str:
    """Return a float with the label tab:NAME. LaTeX numbers it; it needs booktabs and adjustbox."""
    header, rows = table.get_visible_cells()
    is_wrapped = [
        max(map(len, "\n".join(column).split("\n"))) > _MAX_UNWRAPPED_LENGTH
        for column in zip(header, *rows, strict=True)
    ]

    def render_row(cells: list[str]) -> str:
        return " & ".join(map(_render_cell, cells, is_wrapped)) + r" \\"

    note = " Some results are missing." if table.incomplete_jobs else ""
    return "\n".join(
        [
            r"% Needs \usepackage{booktabs,adjustbox}",
            r"\begin{table}\centering",
            rf"\caption{{{escape_latex(f'{table.title}. {table.caption}{note}'.strip())}}}",
            rf"\label{{tab:{table.name}}}",
            r"\begin{adjustbox}{max width=\linewidth,max totalheight=0.75\textheight}",
            rf"\begin{{tabular}}{{{''.join('p{7cm}' if wraps else 'l' for wraps in is_wrapped)}}}",
            r"\toprule",
            render_row(header),
            r"\midrule",
            *map(render_row, rows),
            r"\bottomrule",
            r"\end{tabular}",
            r"\end{adjustbox}",
            r"\end{table}",
            "",
        ]
    )
