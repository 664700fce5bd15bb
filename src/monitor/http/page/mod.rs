//! The front page. It is one document that fetches nothing but this port's `/latencyz`.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

const URL_SAFE: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_');

/// `links` are paths with their titles.
pub fn render<'a>(base_path: &str, links: impl Iterator<Item = (&'a str, &'a str)>) -> String {
    let base = utf8_percent_encode(base_path, URL_SAFE).to_string();
    let links: String = links.map(|(path, title)| format!("<a href=\"{base}{path}\">{title}</a>\n")).collect();
    format!(
        include_str!("page.html"),
        version = env!("CARGO_PKG_VERSION"),
        base = base,
        links = links,
        style = include_str!("page.css"),
        script = include_str!("page.js"),
    )
}
