//! A table, and its forms in text, Markdown and HTML. Cells stay text in each.

use std::collections::HashSet;
use std::ops::Range;

/// What a table may take of a window of 1,280 pixels, beside the page's margins and a scroll bar. These three follow
/// from `style.css`.
const TABLE_PIXELS_MAX: usize = 1210;
/// Of a digit in the widest of the usual system fonts.
const CHAR_PIXELS: usize = 9;
const CELL_PADDING_PIXELS: usize = 20;
/// Longer words wrap where room is short.
const WORDS_CHARS_MAX: usize = 24;
/// Columns with these headings are read together with the one before them.
const DEPENDENT_HEADINGS: [&str; 3] = ["Range", "Ratio", "p99 ratio"];

/// A column's heading, and whether it holds words (aligned left) rather than figures.
#[derive(Clone)]
pub struct Column {
    heading: String,
    words: bool,
}

pub fn words(heading: &str) -> Column {
    Column { heading: heading.into(), words: true }
}

pub fn figures(heading: &str) -> Column {
    Column { heading: heading.into(), words: false }
}

pub const MET: &str = "met";
pub const MISSED: &str = "MISSED";

pub struct Table {
    pub title: String,
    /// How to read it.
    legend: String,
    columns: Vec<Column>,
    rows: Vec<Vec<String>>,
}

/// The legends that a document has shown, so that tables of one kind share the first one's.
#[derive(Default)]
pub struct Legends(HashSet<String>);

impl Legends {
    pub fn first_use<'a>(&mut self, table: &'a Table) -> Option<&'a str> {
        self.0.insert(table.legend.clone()).then_some(&table.legend)
    }
}

impl Table {
    /// Leaves out empty columns, and a first cell that repeats the one above. There is no table without rows.
    pub fn new(title: &str, legend: &str, columns: Vec<Column>, mut rows: Vec<Vec<String>>) -> Option<Self> {
        assert!(rows.iter().all(|row| row.len() == columns.len()), "each row has a cell for each column");
        let kept: Vec<_> = (0..columns.len()).filter(|&at| rows.iter().any(|row| !row[at].is_empty())).collect();
        for at in (1..rows.len()).rev() {
            if rows[at][0] == rows[at - 1][0] {
                rows[at][0].clear();
            }
        }
        (!rows.is_empty()).then(|| Self {
            title: title.into(),
            legend: legend.into(),
            columns: kept.iter().map(|&at| columns[at].clone()).collect(),
            rows: rows.iter().map(|row| kept.iter().map(|&at| row[at].clone()).collect()).collect(),
        })
    }

    fn headings(&self) -> Vec<String> {
        self.columns.iter().map(|column| column.heading.clone()).collect()
    }

    pub fn text(&self) -> String {
        let headings = self.headings();
        let lines = || std::iter::once(&headings).chain(&self.rows);
        let width = |at: usize| lines().map(|row| row[at].chars().count()).max().unwrap_or(0);
        let widths: Vec<_> = (0..headings.len()).map(width).collect();
        let mut text = format!("{}\n", self.title);
        for row in lines() {
            let cells = row.iter().zip(&self.columns).zip(&widths).map(|((cell, column), &width)| {
                if column.words { format!("  {cell:<width$}") } else { format!("  {cell:>width$}") }
            });
            text += cells.collect::<String>().trim_end();
            text.push('\n');
        }
        text
    }

    pub fn markdown(&self, legend: Option<&str>) -> String {
        let line = |row: &Vec<String>| {
            row.iter().map(|cell| format!("| {} ", escape_markdown(cell))).collect::<String>() + "|\n"
        };
        let rule: String = self.columns.iter().map(|column| if column.words { "| --- " } else { "| ---: " }).collect();
        let rows: String = self.rows.iter().map(line).collect();
        let legend = legend.map(|legend| escape_markdown(legend) + "\n\n").unwrap_or_default();
        format!("## {}\n\n{legend}{}{rule}|\n{rows}", escape_markdown(&self.title), line(&self.headings()))
    }

    /// A table that is too wide for the page continues below itself, with the columns that name its rows repeated.
    pub fn html(&self, legend: Option<&str>) -> String {
        let legend = legend.map(|legend| format!("<p class=\"legend\">{}</p>\n", escape_html(legend)));
        let names = 0..self.columns.iter().take_while(|column| column.words).count();
        let room = TABLE_PIXELS_MAX.saturating_sub(self.pixels(names.clone()));
        let parts = self.split(names.end, room).into_iter().map(|part| names.clone().chain(part).collect::<Vec<_>>());
        legend.into_iter().chain(parts.map(|columns| self.html_of(&columns))).collect()
    }

    /// Divides the columns from `first` on into runs of at most `room` pixels, or else of one figure.
    fn split(&self, first: usize, room: usize) -> Vec<Range<usize>> {
        let count = self.columns.len();
        let may_end_at = |&at: &usize| at == count || !DEPENDENT_HEADINGS.contains(&self.columns[at].heading.as_str());
        let (mut parts, mut part) = (Vec::new(), first..first);
        for end in (first + 1..=count).filter(may_end_at) {
            if !part.is_empty() && self.pixels(part.start..end) > room {
                parts.push(part.clone());
                part.start = part.end;
            }
            part.end = end;
        }
        parts.push(part);
        parts
    }

    /// An estimate, on the high side, of the least width that these columns need.
    fn pixels(&self, columns: Range<usize>) -> usize {
        let chars = |text: &str| text.chars().count();
        let width = |at: usize| {
            let Column { heading, words } = &self.columns[at];
            let cells = self.rows.iter().map(|row| match split_aside(&row[at]) {
                _ if *words => chars(&row[at]).min(WORDS_CHARS_MAX),
                (figure, aside) => chars(figure).max(chars(aside)),
            });
            let heading = heading.split(' ').map(|word| chars(word).min(WORDS_CHARS_MAX));
            cells.chain(heading).max().unwrap_or(0) * CHAR_PIXELS + CELL_PADDING_PIXELS
        };
        columns.map(width).sum()
    }

    fn html_of(&self, columns: &[usize]) -> String {
        let heading = |&at: &usize| {
            let Column { heading, words } = &self.columns[at];
            format!("<th{}>{}</th>", if *words { " class=\"words\"" } else { "" }, wrappable(heading))
        };
        let row = |row: &Vec<String>| {
            let cells: String = columns.iter().map(|&at| html_cell(&row[at], &self.columns[at])).collect();
            format!("<tr{}>{cells}</tr>\n", if row[0].is_empty() { "" } else { " class=\"first\"" })
        };
        format!(
            "<div class=\"table\"><table>\n<thead><tr>{}</tr></thead>\n<tbody>\n{}</tbody></table></div>\n",
            columns.iter().map(heading).collect::<String>(),
            self.rows.iter().map(row).collect::<String>()
        )
    }
}

/// A figure, and what follows it in brackets.
fn split_aside(cell: &str) -> (&str, &str) {
    cell.find(" (").map_or((cell, ""), |at| (&cell[..at], &cell[at + 1..]))
}

fn html_cell(cell: &str, column: &Column) -> String {
    match split_aside(cell) {
        (MET, _) => format!("<td class=\"words met\">{}</td>", escape_html(cell)),
        (MISSED, _) => format!("<td class=\"words missed\">{}</td>", escape_html(cell)),
        _ if column.words => format!("<td class=\"words\">{}</td>", wrappable(cell)),
        (figure, "") => format!("<td>{}</td>", escape_html(figure)),
        (figure, aside) => format!("<td>{} <small>{}</small></td>", escape_html(figure), escape_html(aside)),
    }
}

/// Escapes text, and lets a browser break its long words, such as a server's URL.
fn wrappable(text: &str) -> String {
    let word = |word: &str| {
        let chars: Vec<_> = word.chars().collect();
        let pieces = chars.chunks(WORDS_CHARS_MAX).map(|piece| escape_html(&String::from_iter(piece)));
        pieces.collect::<Vec<_>>().join("<wbr>")
    };
    text.split(' ').map(word).collect::<Vec<_>>().join(" ")
}

pub fn escape_html(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

pub fn escape_markdown(text: &str) -> String {
    text.chars().flat_map(|c| "\\`*_[]<>|&".contains(c).then_some('\\').into_iter().chain([c])).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table() -> Table {
        let rows = [["a", "", "1"], ["a", "", "<b>|"]].map(|row| row.map(String::from).to_vec()).to_vec();
        Table::new("T", "L", vec![words("Name"), figures("Empty"), figures("µs")], rows).unwrap()
    }

    #[test]
    fn text_is_aligned_without_empty_columns_or_repeats() {
        assert_eq!(table().text(), "T\n  Name    µs\n  a        1\n        <b>|\n");
    }

    #[test]
    fn a_wide_table_continues_below_with_its_names_and_keeps_a_ratio_by_its_figure() {
        let headings = ["Name"].into_iter().chain(["Rate", "Range", "Ratio"].repeat(5));
        let columns = headings.map(|heading| if heading == "Name" { words(heading) } else { figures(heading) });
        let row = ["x".repeat(200)].into_iter().chain((0..15).map(|at| format!("{at:012} (1.01–1.23)"))).collect();
        let html = Table::new("T", "L", columns.collect(), vec![row]).unwrap().html(None);
        let parts: Vec<_> = html.split("<table>").skip(1).collect();
        assert_eq!(parts.iter().map(|part| part.matches("<small>").count()).collect::<Vec<_>>(), [6, 6, 3]);
        assert!(parts.iter().all(|part| part.contains("Name</th><th>Rate") && part.contains("x<wbr>x")));
    }

    #[test]
    fn a_legend_is_shown_once() {
        let (mut legends, table) = (Legends::default(), table());
        assert_eq!([legends.first_use(&table), legends.first_use(&table)], [Some("L"), None]);
    }

    #[test]
    fn cells_stay_text() {
        assert!(table().html(None).contains("<td>&lt;b&gt;|</td>"));
        assert!(table().markdown(None).ends_with("|  | \\<b\\>\\| |\n"));
    }
}
