//! A table, and its forms in text, Markdown and HTML. Cells stay text in each.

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
    pub legend: String,
    columns: Vec<Column>,
    rows: Vec<Vec<String>>,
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

    pub fn markdown(&self) -> String {
        let line = |row: &Vec<String>| {
            row.iter().map(|cell| format!("| {} ", escape_markdown(cell))).collect::<String>() + "|\n"
        };
        let rule: String = self.columns.iter().map(|column| if column.words { "| --- " } else { "| ---: " }).collect();
        let rows: String = self.rows.iter().map(line).collect();
        let (title, legend) = (escape_markdown(&self.title), escape_markdown(&self.legend));
        format!("## {title}\n\n{legend}\n\n{}{rule}|\n{rows}", line(&self.headings()))
    }

    pub fn html(&self) -> String {
        let cells = |tag: &str, row: &[String]| -> String {
            let cell = |(cell, column): (&String, &Column)| {
                let class = match cell.as_str() {
                    MET => " class=\"words met\"",
                    MISSED => " class=\"words missed\"",
                    _ if column.words => " class=\"words\"",
                    _ => "",
                };
                format!("<{tag}{class}>{}</{tag}>", escape_html(cell))
            };
            row.iter().zip(&self.columns).map(cell).collect()
        };
        let row = |row: &Vec<String>| {
            format!("<tr{}>{}</tr>\n", if row[0].is_empty() { "" } else { " class=\"first\"" }, cells("td", row))
        };
        format!(
            "<div class=\"table\"><table>\n<thead><tr>{}</tr></thead>\n<tbody>\n{}</tbody></table></div>\n",
            cells("th", &self.headings()),
            self.rows.iter().map(row).collect::<String>()
        )
    }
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
    fn cells_stay_text() {
        assert!(table().html().contains("<td>&lt;b&gt;|</td>"));
        assert!(table().markdown().ends_with("|  | \\<b\\>\\| |\n"));
    }
}
